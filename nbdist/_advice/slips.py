"""Decides which slips the ranks' observations of one optimizer step show. The functions are pure."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._base import text
from .._protocol.observations import StepSeen

Step = Mapping[int, StepSeen]  # by rank, for all that train the model together


class Slip(NamedTuple):
    kind: str
    place: str
    words: str


def _all_equal(values: Iterable[object]) -> bool:
    first, *others = values
    return first is not None and all(other == first for other in others)


def _all_different(values: Iterable[object]) -> bool:
    listed = list(values)
    return None not in listed and len(set(listed)) == len(listed)


def _first(step: Step) -> StepSeen:
    return step[min(step)]


def same_batches(step: Step) -> Slip | None:
    """Equal inputs with different losses mean different targets, unless the model draws random numbers."""
    seen = step.values()
    first = _first(step)
    are_replicas = first.wrapper == "none" and _all_equal(own.weights for own in seen)
    if first.wrapper not in ("ddp", "fsdp") and not are_replicas:
        return None
    if not _all_equal(own.inputs for own in seen):
        return None
    if not first.is_random and not _all_equal(own.loss for own in seen):
        return None
    return Slip(
        "same batches",
        first.place,
        f"{text.who(step).capitalize()} give {first.model} the same batches, so they all do the same work. Give the "
        "DataLoader `sampler=DistributedSampler(dataset)`. For data that is drawn at random, use seeds that differ, "
        "as with `torch.manual_seed(rank)`.",
    )


def unequal_batches(step: Step) -> Slip | None:
    """Inputs that differ are right if the model's plan takes them for shards, and so declares none to be equal."""
    for rank in step:
        for ranks in step[rank].replicated:
            if not step.keys() >= set(ranks):
                continue
            seen = [step[member] for member in ranks]
            digests = [[own.inputs for own in seen], [own.replicated.get(ranks) for own in seen]]
            if all(None not in values and not _all_equal(values) for values in digests):
                return Slip(
                    "unequal batches",
                    step[rank].place,
                    f"{text.who(ranks).capitalize()} are one tensor-parallel group, and give {step[rank].model} "
                    "different batches. Those must be equal, since each rank computes a part of the same layer. Seed "
                    "or divide the data by the data-parallel rank, and not by `rank`.",
                )
    return None


def drift(step: Step) -> Slip | None:
    """Replicas are a wrapper's copies, and weights whose gradients the user's own code has made equal."""
    seen = step.values()
    first = _first(step)
    have_same_gradients = _all_equal(own.gradients for own in seen)
    is_averaged_by_hand = have_same_gradients and _all_equal(own.recipe for own in seen)
    if first.wrapper == "none" and not is_averaged_by_hand:
        return None
    for name, digest in first.weights.items():
        others = [rank for rank, own in step.items() if own.weights.get(name, digest) != digest]
        if not others:
            continue
        what = f"the optimizer's parameter {name}" if first.wrapper == "none" else f"`{name}`"
        return Slip(
            "drift",
            first.place,
            f"The replicas of {first.model} have drifted apart. After optimizer step {first.step:,}, {what} is the "
            f"first that differs, between rank {min(step)} and {text.who(others)}. {_cure_for_drift(step)}",
        )
    return None


def _cure_for_drift(step: Step) -> str:
    wrapper = _first(step).wrapper
    if _all_equal(own.start for own in step.values()):
        if wrapper == "ddp":
            return "Call the DDP wrapper and not its `.module`, and give every rank the same optimizer settings."
        return "Update them alike on every rank."
    cause = "They differed before this cell's first step."
    if wrapper == "fsdp":
        return f"{cause} `fully_shard` does not make them equal, so call `torch.manual_seed(0)` before building it."
    return f"{cause} Make them equal with `dist.broadcast(weight.data, 0)`."


def loose_model(step: Step) -> Slip | None:
    """Call this only if the ranks have exchanged nothing. Each return is a sign of models that are meant to differ."""
    seen = step.values()
    first = _first(step)
    if any(own.wrapper != "none" for own in seen):
        return None
    if not _all_equal(own.recipe for own in seen):  # It is a sweep.
        return None
    have_same_start = _all_equal(own.start for own in seen)
    have_same_weights = _all_equal(own.weights for own in seen)
    have_same_inputs = _all_equal(own.inputs for own in seen)
    if have_same_weights and not have_same_inputs:  # Something keeps them in step after all.
        return None
    if not have_same_weights and _all_equal(own.loss for own in seen):  # They are parts of one model.
        return None
    should_be_equal = have_same_start and have_same_inputs and not first.is_random
    if should_be_equal and not have_same_weights:  # The losses differ.
        return None
    have_own_seeds = not have_same_start and _all_different(own.seed for own in seen)
    if have_own_seeds and not first.has_sampler:  # It is an ensemble.
        return None
    return Slip("loose", first.place, unwrapped(step, first.model))


def unwrapped(ranks: Iterable[int], model: str) -> str:
    name = model.strip("`") if model.startswith("`") else "model"
    return (
        f"{text.who(ranks).capitalize()} each train their own copy of {model}, and nothing keeps them in step. To "
        f"train one model, wrap it before its first step: `{name} = torch.nn.parallel.DistributedDataParallel({name})`."
    )
