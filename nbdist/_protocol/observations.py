"""What a rank tells the notebook about a cell's training, unasked. A digest is None if it could not be made."""

from typing import Literal

from . import messages as m

Wrapper = Literal["ddp", "fsdp", "other", "none"]  # "other" is any parallelism that promises no equal replicas


class Observation(m.Request[m.Done]):
    """It is sent with the number 0, and gets no answer."""

    serial: int
    place: str  # the user's line


class StepSeen(Observation):
    """One of the few optimizer steps that are looked at."""

    optimizer: int  # its number among the cell's
    step: int
    model: str
    wrapper: Wrapper
    members: tuple[int, ...]  # the ranks among which the wrapper averages gradients, or else all
    copies: tuple[int, ...]  # the ranks that have copies of the same weights, or of the same shards
    weights: dict[str, int]  # by name, a digest of some elements of each parameter after the step
    gradients: int | None
    start: int  # of the weights before the optimizer's first step in the cell
    recipe: int  # of the model's structure, the optimizer's settings and the inputs' shapes
    inputs: int | None
    loss: int | None
    is_random: bool  # The forward pass drew random numbers.
    replicated: dict[tuple[int, ...], int]  # the tensors that tensor parallelism took to be equal on these ranks
    seed: int | None  # if the user chose one
    has_sampler: bool  # A DistributedSampler gave its batch.


class Exchanged(Observation):
    """Since training began, the ranks have sent each other more than a few numbers."""


class DatasetSeen(Observation):
    """A DistributedSampler has begun to divide this dataset among all ranks."""

    digest: int
    seed: int


class OrderRepeated(Observation):
    pass


class FileWritten(Observation):
    """The user's code has written a file from its start."""

    host: str
    path: str
    shard_holders: int  # if it holds shards: how many ranks have parts of their tensors


class StepsTaken(Observation):
    """The rank has trained on since it saved shards. So all others are past that line too."""


class ModelsTrained(Observation):
    classes: dict[str, frozenset[str]]  # by variable, the names of the notebook's classes in the model
    optimizers: dict[str, tuple[str, ...]]  # by the model's variable
