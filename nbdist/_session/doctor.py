"""`%distributed doctor`: starts ranks of its own, and tests that they train and survive each kind of fault.

Every trial has a deadline, since the doctor is called when something hangs.
"""

import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any

from .._base import helper_thread, text
from .._base.errors import Deadlock, RankCrashed, RankError
from .._environment.options import Options
from .._output import views
from .._tools import diagnosis
from .._tools.diagnosis import FAILED, OK, SKIPPED, WARNING, Finding
from .._variables.notebook_objects import Namespace
from . import requests
from .placing import place
from .session import Session

_START_SECONDS = 60
_TRIAL_SECONDS = 15
_DEVICES = """
import os, torch.cuda as cuda, time, warnings
with warnings.catch_warnings(record=True) as heard:
    warnings.simplefilter("always")
    unused = device.type == "cpu" and os.path.exists("/dev/nvidiactl") and not cuda.is_available()
why = "".join(str(warning.message) for warning in heard) if torch.version.cuda else "this torch was built without CUDA"
name = f"{cuda.get_device_name(device)}, CUDA {torch.version.cuda}" if device.type == "cuda" else device.type
if "nccl" in dist.get_backend():
    name += ", NCCL " + ".".join(map(str, cuda.nccl.version()))
name, why if unused else ""
"""
_BANDWIDTH = """
big = torch.ones(1 << 22, device=device)
dist.all_reduce(big)
right = bool((big == world_size).all())
began = time.perf_counter()
for _ in range(5):
    dist.all_reduce(big)
big[0].item()
right, 5 * big.nbytes / (time.perf_counter() - began)
"""
_MODEL = """
import os, time
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
mark = torch.tensor(rank, device=device)
def step(trouble=lambda: None):
    model.zero_grad()
    loss = model(torch.ones(1, device=device) * rank).sum()
    rank == 1 and trouble()
    loss.backward()
    return abs(model.module.weight.grad.item() - (world_size - 1) / 2) < 1e-4 and mark.item() == rank
step()
"""


class _Wrong(Exception):
    """A trial ran, but its result is not what it should be."""


class _Trials:
    """Each trial returns a verdict and its details. Later ones use the ranks and variables of earlier ones."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.session: Session | None = None

    def run(self, source: str) -> list[Any]:
        assert self.session is not None
        code = requests.code(source, "<doctor>", display=False)
        request = self.session.request(code, None, None, keep=True, namespace=Namespace())
        return list(self.session.perform(request, views.Settings(views.HIDDEN)).outcome.values.values())

    def start(self) -> tuple[str, str]:
        options = replace(self._options.for_passing_world(), n=max(2, place(self._options).size))
        self.session = Session(options, place(options))
        self.run("")
        return OK, self.session.describe()

    def devices(self) -> tuple[str, str]:
        names, troubles = zip(*self.run(_DEVICES), strict=True)
        if troubles[0]:
            return WARNING, f"an NVIDIA GPU is there, but unused: {troubles[0]}"
        ranks_by_name = text.alike(dict(enumerate(names)))
        return OK, "; ".join(f"{text.who(ranks)}: {name}" for name, ranks in ranks_by_name.items())

    def all_reduce(self) -> tuple[str, str]:
        right, speeds = zip(*self.run(_BANDWIDTH), strict=True)
        if not all(right) or not all(self.run(_MODEL)):
            raise _Wrong("the sum is wrong")
        return OK, f"16 MiB at {text.size(min(speeds))}/s"

    def fault(self, trouble: str, expected: type[BaseException]) -> tuple[str, str]:
        """Have rank 1 evaluate `trouble` in the middle of a training step. Check the error, and the next step."""
        assert self.session is not None
        self.session.who()  # waits for the snapshot
        began = time.monotonic()
        running = helper_thread.start(lambda: self.run(f"step(lambda: {trouble})"))
        if expected is KeyboardInterrupt:
            # Interrupt only once rank 1 has reached its trouble.
            while not futures.wait([running], 0.1).done and "<lambda>" not in self.session.stacks():
                pass
            self.session.interrupt()
        error = running.exception()
        if type(error) is not expected:
            raise _Wrong(f"expected {expected.__name__}, but got {text.summary(error) if error else 'no error'}")
        seconds = time.monotonic() - began
        if not all(self.run("step()")):
            raise _Wrong("the next training step is wrong")
        return OK, f"{expected.__name__} in {seconds:.1f} s, and DDP trains on"


def examine(given: Mapping[str, Any], say: Callable[[str], object] = lambda line: None) -> tuple[str, bool]:
    """Return the report, and whether nothing failed. `say` gets each of its lines as soon as that is known."""
    trials = _Trials(Options().updated(given))
    steps: dict[str, Callable[[], tuple[str, str]]] = {
        "start": trials.start,
        "devices": trials.devices,
        "all-reduce": trials.all_reduce,
        "a typo": partial(trials.fault, "typo", RankError),
        "a deadlock": partial(trials.fault, "dist.recv(mark.clone(), 0)", Deadlock),
        "an interrupt": partial(trials.fault, "time.sleep(600)", KeyboardInterrupt),
        "a killed rank": partial(trials.fault, "os.kill(os.getpid(), 9)", RankCrashed),
    }
    lines: list[str] = []

    def add(*news: str) -> None:
        lines.extend(news)
        for line in news:
            say(line)

    findings = [diagnosis.versions(), *diagnosis.shared_memory()]
    add(*diagnosis.header(), *map(diagnosis.row, findings))
    healthy = True
    try:
        for name, step in steps.items():
            finding = _attempt(name, step) if healthy else Finding(name, SKIPPED)
            findings.append(finding)
            add(diagnosis.row(finding))
            if finding.verdict == FAILED:
                healthy = False
    finally:
        if trials.session is not None:
            futures.wait([helper_thread.start(trials.session.close)], _TRIAL_SECONDS)
    backend = trials.session.placement.backend if trials.session else ""
    add("", *diagnosis.prescriptions(findings, backend), diagnosis.verdict(findings))
    return "\n".join(lines), healthy


def _attempt(name: str, step: Callable[[], tuple[str, str]]) -> Finding:
    seconds = _START_SECONDS if name == "start" else _TRIAL_SECONDS
    outcome = helper_thread.start(step)
    if not futures.wait([outcome], seconds).done:
        return Finding(name, FAILED, f"{diagnosis.HUNG} in {seconds} s")
    error = outcome.exception()
    if error is not None:
        return Finding(name, FAILED, str(error) or text.summary(error))
    return Finding(name, *outcome.result())
