"""Looks at a few of each optimizer's steps: what the model was given, and what became of its weights."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._base import debug_log, stacks
from .._collectives.rank_counter import CollectiveCounter
from .._compat import rank_calls, rank_models, rank_partitions, torch_values
from .._faults import rank_families, rank_steps
from .._protocol import observations as o
from .._variables import parallel
from . import rank_digests
from .rank_sender import Sender, users_line

_FIRST_STEPS = 4  # These are all looked at, then each power of two, and then one in `_PERIOD`.
_PERIOD = 512
_MOST_CALLS = 32  # of modules, after which a step's inputs are given up
_FEW_NUMBERS = 16  # A smaller collective is taken for one of metrics.
_MOST_OPTIMIZERS = 16  # in one cell


def is_sampled(step: int) -> bool:
    if step <= _FIRST_STEPS:
        return step > 1  # Until its first step, nobody knows of an optimizer.
    is_power_of_two = step & (step - 1) == 0
    return is_power_of_two or step % _PERIOD == 0


def _settings(optimizer: Any) -> str:
    groups = []
    for group in optimizer.param_groups:
        groups.append({key: value for key, value in group.items() if key != "params"})
    return f"{type(optimizer).__name__} {groups}"


@dataclass
class _Forward:
    """What was seen of a step up to its first backward pass."""

    parameter_ids: set[int]
    inputs: list[int | None] = field(default_factory=list)
    structure: list[object] = field(default_factory=list)
    replicated: dict[tuple[int, ...], int] = field(default_factory=dict)
    model: str = "the model"
    place: str = ""
    is_random: bool = False
    loss: int | None = None
    is_over: bool = False


@dataclass
class _Training:
    """One optimizer's work in the cell."""

    number: int
    start: int
    steps: int = 0
    forward: _Forward | None = None  # if its next step is to be looked at


class _Replication(NamedTuple):
    wrapper: o.Wrapper
    members: tuple[int, ...]
    copies: tuple[int, ...]
    parameters: dict[str, Any]


class TrainingObserver:
    def __init__(
        self, sender: Sender, families: rank_families.Families, counter: CollectiveCounter, device: torch.device
    ) -> None:
        self._sender = sender
        self._families = families
        self._counter = counter
        self._device = device
        self._calls = rank_calls.OutermostCalls(self._around_call)
        self._calls_left = 0
        self.begin_cell()

    def begin_cell(self) -> None:
        self._trainings: WeakKeyDictionary[Any, _Training | None] = WeakKeyDictionary()
        self._count = 0
        self._began = 0.0  # when the cell took its first step
        self._least_exchange: int | None = None  # in elements. It is set while an exchange is being looked for.
        self._has_exchanged = False

    def end_cell(self) -> None:
        self._calls.close()
        self._look_for_exchange()

    def suspend(self) -> None:
        """What runs next is not the cell's, so the step that is under way goes unseen."""
        self._calls.close()
        for training in filter(None, self._trainings.values()):
            training.forward = None

    def before_step(self, optimizer: Any) -> None:
        if optimizer in self._trainings:
            return
        self._trainings[optimizer] = None
        is_inner = rank_steps.steps_under_way(stacks.walk(sys._getframe())) > 1
        if is_inner or self._count == _MOST_OPTIMIZERS or dist.get_world_size() == 1:
            return
        self._count += 1
        self._began = self._began or time.time()
        start = rank_digests.of_text(rank_digests.of_samples(parallel.parameters(optimizer)))
        self._trainings[optimizer] = _Training(self._count, start)

    def after_step(self, optimizer: Any, has_sampler: bool) -> None:
        training = self._trainings.get(optimizer)
        if training is None:
            return
        is_wanted = training.forward is not None or is_sampled(training.steps + 2)
        if is_wanted and rank_steps.steps_under_way(stacks.walk(sys._getframe())) > 1:
            return  # A subclass's step has called its base's.
        training.steps += 1
        forward = training.forward
        training.forward = None
        if forward is not None:
            self._report(optimizer, training, forward, has_sampler)
        if is_sampled(training.steps + 1):
            training.forward = _Forward(set(map(id, parallel.parameters(optimizer))))
            self._calls_left = _MOST_CALLS
            self._calls.open()

    # The forward pass

    def _open_forwards(self) -> list[_Forward]:
        forwards = []
        for training in filter(None, self._trainings.values()):
            if training.forward is not None and not training.forward.is_over:
                forwards.append(training.forward)
        return forwards

    def note_batch(self, batch: Any) -> None:
        """Compiled code hides a model's inputs, so a loader's batches stand in for them."""
        if self._calls.is_open or self._calls_left <= 0:
            return
        self._calls_left -= 1
        digest = rank_digests.of_inputs(batch)
        for forward in self._open_forwards():
            forward.place = forward.place or users_line()
            forward.inputs.append(digest)

    def _around_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        forwards: list[_Forward] = []
        with debug_log.ignoring_errors("looking at a model's inputs"):
            if torch.is_grad_enabled() and self._sender.is_on():
                forwards = self._note_inputs(module, (args, kwargs))
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._calls.close()
            for forward in self._open_forwards():
                forward.inputs.append(None)
        if not forwards:
            return call()

        def note_replicated(ranks: tuple[int, ...], tensor: Any) -> None:
            with debug_log.ignoring_errors("looking at a replicated tensor"):
                for forward in forwards:
                    if ranks not in forward.replicated and not isinstance(tensor, torch.nn.Parameter):
                        forward.replicated[ranks] = rank_digests.of_inputs(tensor) or 0

        random_state = self._random_state()
        with rank_calls.noting_replicated(note_replicated):
            result = call()
        for forward in forwards:
            forward.is_random |= self._random_state() != random_state
        return result

    def _note_inputs(self, module: Any, inputs: Any) -> list[_Forward]:
        """Return the steps that train this module."""
        own = set(map(id, module.parameters()))
        forwards = [forward for forward in self._open_forwards() if not own.isdisjoint(forward.parameter_ids)]
        if not forwards:
            return []
        digest = rank_digests.of_inputs(inputs)
        shapes = [leaf.shape[:1] for leaf in rank_digests.leaves(inputs) if isinstance(leaf, torch.Tensor)]
        for forward in forwards:
            if not forward.inputs:
                forward.place = users_line()
                forward.model = self._sender.name_of(module)
            forward.inputs.append(digest)
            forward.structure.append((rank_digests.of_text(module), shapes))
        return forwards

    def _random_state(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return [state.numpy().tobytes() for state in states]

    def before_backward(self, losses: Any) -> None:
        if not self._calls_left:
            return
        forwards = self._open_forwards()
        for forward in forwards:
            if forward.inputs:
                forward.loss = rank_digests.of_inputs([rank_digests.local(loss) for loss in losses])
                forward.is_over = True
        if all(forward.is_over for forward in forwards):
            self._calls_left = 0
            self._calls.close()

    # The step

    def _report(self, optimizer: Any, training: _Training, forward: _Forward, has_sampler: bool) -> None:
        wrapper, members, copies, parameters = self._replication(optimizer, forward.parameter_ids)
        gradients = [weight.grad for weight in parameters.values() if weight.grad is not None]
        gradients_digest = None
        if wrapper == "none":
            if not self._has_exchanged:
                self._least_exchange = min(_FEW_NUMBERS, max(weight.numel() for weight in parameters.values()))
                self._look_for_exchange()
            gradients_digest = rank_digests.of_text(rank_digests.of_samples(gradients)) if gradients else None
        has_inputs = bool(forward.inputs) and None not in forward.inputs
        shapes = [tuple(weight.shape) for weight in parameters.values()]
        seed = torch.initial_seed()
        self._sender.send(
            o.StepSeen,
            place=forward.place,
            optimizer=training.number,
            step=training.steps,
            model=forward.model,
            wrapper=wrapper,
            members=members,
            copies=copies,
            weights=dict(zip(parameters, rank_digests.of_samples(parameters.values()), strict=True)),
            gradients=gradients_digest,
            start=training.start,
            recipe=rank_digests.of_text((_settings(optimizer), shapes, forward.structure)),
            inputs=rank_digests.of_text(forward.inputs) if has_inputs else None,
            loss=forward.loss,
            is_random=forward.is_random,
            replicated=forward.replicated,
            seed=seed if seed < 1 << 32 else None,  # The one that torch draws by itself has 64 bits.
            has_sampler=has_sampler,
        )

    def _replication(self, optimizer: Any, ids: set[int]) -> _Replication:
        everyone = tuple(range(dist.get_world_size()))
        for ddp in self._families.live().values():
            own = {name: weight for name, weight in rank_families.replicated(ddp).items() if id(weight) in ids}
            if own and rank_models.averages_plainly(ddp):
                members = rank_families.group_members(ddp)
                return _Replication("ddp", members, members, own)
            if own:
                return _Replication("other", everyone, (), {})
        members = rank_models.fsdp_ranks(ids)
        for root in rank_partitions.fsdp1_roots():
            if not ids.isdisjoint(map(id, root.parameters())):
                members = tuple(dist.get_process_group_ranks(root.process_group))
        if members:
            return _Replication("fsdp", members, *rank_models.fsdp_replicas(ids))
        parameters = parallel.parameters(optimizer)
        if rank_families.is_split(optimizer) or not all(map(torch_values.is_plain_tensor, parameters)):
            return _Replication("other", everyone, (), {})
        numbered = {str(index): weight for index, weight in enumerate(parameters)}
        return _Replication("none", everyone, everyone, numbered)

    def _look_for_exchange(self) -> None:
        """Pipelines, tensor parallelism by hand and federated averaging all train models that differ, on purpose."""
        least = self._least_exchange
        if least is None:
            return
        traffic = self._counter.counts()
        sizes = []
        for kind in {lane.kind for lane in traffic.issued} & {"gloo", "nccl"}:
            for entry in self._counter.recorded(kind):
                if entry.time >= self._began and entry.name != "barrier":
                    sizes.append(int(dict(entry.details).get("size", least)))
        has_messages = bool(traffic.sent or traffic.received)
        if has_messages or max(sizes, default=-1) >= least:
            self._least_exchange = None
            self._has_exchanged = True
            self._sender.send(o.Exchanged)
