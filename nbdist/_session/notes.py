"""What a user would not expect of their variables, each said once."""

import sys
from collections.abc import Iterable

from .._base import text
from .._pool.pool import Pool, successes
from .._pool.startup import Startup
from .._protocol import messages as m
from .._variables import parallel
from .._variables.ledger import Ledger, Origin
from .requests import CellRequest, Code


class Notes:
    def __init__(self, pool: Pool, startup: Startup, ledger: Ledger) -> None:
        self._pool, self._startup, self._ledger = pool, startup, ledger
        self._said: set[object] = set()

    def _once(self, subject: object, note: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._pool.job.note(note)

    def on_what_stays_behind(self, request: CellRequest, rank_names: set[str]) -> None:
        values, rank = request.namespace.values, request.ranks[0]
        seat, size = self._startup.seats[rank], self._startup.placement.size
        own = {"rank": rank, "local_rank": seat.local_rank, "world_size": size, "device": seat.device}
        for name in sorted(rank_names & values.keys()):
            if str(values[name]) != str(own[name]) or (name.endswith("rank") and size > 1):
                self._once(name, f"The notebook's `{name}` is not sent: each rank has its own.")
        if isinstance(request.task, Code) and "manual_seed" in request.task.cell.attributes:
            self._said.add("torch seed")
        if getattr(sys.modules.get("torch"), "initial_seed", lambda: 1 << 63)() < 1 << 32:  # the system's has 64 bits
            advice = "To seed them, call torch.manual_seed there."
            self._once("torch seed", f"The notebook's torch seed does not reach the ranks. {advice}")

    def on_loose_models(self, request: CellRequest, seen: Iterable[str]) -> None:
        """Those that the ranks got as one value, and that several have changed."""
        for name in seen:
            slots = {rank: one.slots.get(name) for rank, one in enumerate(self._ledger.ranks)}
            editors = [rank for rank, slot in slots.items() if slot and slot.origin is Origin.EDITED]
            if (
                len(editors) < 2
                or ("loose", name) in self._said
                or not parallel.is_model(request.namespace.values.get(name))
            ):
                continue
            if self._differing(editors, m.Digest((name,), loose_models=True)):
                self._once(
                    ("loose", name),
                    f"The copies of `{name}` on {text.who(editors)} now differ, and nothing keeps them in step. "
                    "To train one model, wrap it in DistributedDataParallel.",
                )

    def on_pulled(self, request: CellRequest) -> None:
        if (
            request.gives
            and len(request.ranks) > 1
            and (names := self._differing(request.ranks, m.Digest(request.pull)))
        ):
            verb = "differs" if len(names) == 1 else "differ"
            taken = f"rank {request.pull_from[0]}'s was pulled"
            self._pool.job.note(f"{text.names(names)} {verb} by rank, and {taken}. For every rank's, use -o.")

    def _differing(self, ranks: Iterable[int], request: m.Digest) -> list[str]:
        answers = successes(self._pool.ask(dict.fromkeys(ranks, request))).values()
        return [name for name in request.names if len({one[name] for one in answers if name in one}) > 1]
