"""Where stored bytes lie: in a node's store, in another rank's export, or in a saved folder."""

from dataclasses import field
from typing import NamedTuple

from .._compat.torch_values import Held
from .messages import Message
from .spill import Parcel


class Cutout(NamedTuple):
    """Which elements of a whole tensor a rank holds, and how they lie in a region."""

    held: Held
    is_flat: bool  # `held` counts along the flattened tensor, as FSDP1 cuts it
    offset: int  # like the strides, it counts elements
    strides: tuple[int, ...]


class Place(NamedTuple):
    file: str
    offset: int


class SavedTensor(NamedTuple):
    place: Place
    dtype: str
    width: int
    shape: tuple[int, ...]


class Sources(Message):
    """Where a rank finds the bytes that it is to restore."""

    places: dict[int, Place] = field(default_factory=dict)  # of chunks
    # A file that is in neither of these two is in the rank's store.
    parcels: dict[str, Parcel] = field(default_factory=dict)  # the files that are sent to the rank
    paths: dict[str, str] = field(default_factory=dict)  # those that it reads straight from a saved folder
    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    # The regions that a folder holds only as parts of whole tensors, by their chunks.
    derived: dict[tuple[int, ...], list[tuple[SavedTensor, Cutout]]] = field(default_factory=dict)
    era: int | None = None  # a new number for each load of a folder
