"""Warnings about variables that do not behave as a user would expect. Most are given only once."""

import sys
from collections.abc import Iterable

from .._advice import slips
from .._advice.adviser import Adviser
from .._base import text
from .._pool.pool import Pool, successes
from .._pool.startup import Startup
from .._protocol import messages as m
from .._variables import parallel
from .._variables.ledger import Ledger, Origin
from .requests import CellRequest, Code


class Notes:
    def __init__(self, pool: Pool, startup: Startup, ledger: Ledger, adviser: Adviser) -> None:
        self._adviser = adviser
        self._pool = pool
        self._startup = startup
        self._ledger = ledger
        self._said: set[object] = set()

    def _once(self, subject: object, note: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._pool.job.note(note)

    def on_what_stays_behind(self, request: CellRequest, rank_names: set[str]) -> None:
        """Warn of what the notebook has and the ranks do not get: its own `rank` or `device`, and its torch seed."""
        values = request.namespace.values
        rank = request.ranks[0]
        seat = self._startup.seats[rank]
        size = self._startup.placement.size
        own = {"rank": rank, "local_rank": seat.local_rank, "world_size": size, "device": seat.device}
        for name in sorted(rank_names & values.keys()):
            varies_by_rank = name.endswith("rank") and size > 1
            if str(values[name]) != str(own[name]) or varies_by_rank:
                self._once(name, f"The notebook's `{name}` is not sent: each rank has its own.")
        if isinstance(request.task, Code) and "manual_seed" in request.task.cell.attributes:
            self._said.add("torch seed")
        if _is_torch_seeded():
            advice = "To seed them, call torch.manual_seed there."
            self._once("torch seed", f"The notebook's torch seed does not reach the ranks. {advice}")

    def on_loose_models(self, request: CellRequest, seen: Iterable[str]) -> None:
        """Warn of a notebook's model that several ranks have updated by hand, where the adviser sees no steps."""
        if self._adviser.has_seen_steps or self._startup.options.advice == "off" or not request.is_users_run:
            self._said.update(("loose", name) for name in seen if self._ranks_that_edited(name))
            return
        for name in seen:
            editors = self._ranks_that_edited(name)
            if len(editors) < 2 or ("loose", name) in self._said:
                continue
            if not parallel.is_model(request.namespace.values.get(name)):
                continue
            if self._differing(editors, m.Digest((name,), loose_models=True)):
                self._said.add(("loose", name))
                self._adviser.say("loose", name, slips.unwrapped(editors, f"`{name}`"))

    def _ranks_that_edited(self, name: str) -> list[int]:
        editors = []
        for rank, holdings in enumerate(self._ledger.ranks):
            slot = holdings.slots.get(name)
            if slot is not None and slot.origin is Origin.EDITED:
                editors.append(rank)
        return editors

    def on_pulled(self, request: CellRequest) -> None:
        """Warn if the value that was pulled from one rank is not what the others have."""
        if not request.gives or len(request.ranks) < 2:
            return
        if names := self._differing(request.ranks, m.Digest(request.transfers.pull)):
            verb = "differs" if len(names) == 1 else "differ"
            taken = f"rank {request.transfers.pull_from[0]}'s was pulled"
            self._pool.job.note(f"{text.names(names)} {verb} by rank, and {taken}. For every rank's, use -o.")

    def _differing(self, ranks: Iterable[int], request: m.Digest) -> list[str]:
        """Return the request's names whose values are not the same on all of these ranks that have them."""
        answers = successes(self._pool.ask(dict.fromkeys(ranks, request))).values()
        differing = []
        for name in request.names:
            digests = {answer[name] for answer in answers if name in answer}
            if len(digests) > 1:
                differing.append(name)
        return differing


def _is_torch_seeded() -> bool:
    """A seed that a person chose fits into 32 bits. The one that torch draws by itself has 64."""
    initial_seed = getattr(sys.modules.get("torch"), "initial_seed", None)
    return initial_seed is not None and initial_seed() < 1 << 32
