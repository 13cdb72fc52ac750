"""How a cell is to be protected, and where it has got to. Saved folders name the classes here."""

from typing import Any, NamedTuple


class Course(NamedTuple):
    """What stays the same while a cell is retried and resumed, and how this run of it begins."""

    cell: int = 0  # the same for all runs of one cell
    ranks: tuple[int, ...] = ()
    world_size: int = 0
    retries: int = 0  # how many are left
    wishes: tuple[tuple[str, Any], ...] = ()  # the options that say what the notebook keeps of the cell
    restarts: int = 0  # how many retries there have been
    resumes: bool = False  # It begins at the position that the ranks hold.
    has_safe_points: bool = False
    first_pause: int = 0  # the number of the pause that is wanted at the first safe point


class PositionSummary(NamedTuple):
    """What the notebook knows of a position."""

    stamp: tuple[int, object]  # the same on all ranks
    course: Course
    python: str
    label: str
    loop: int  # the number of the innermost loop that is under way
    line: int
    iterations: int  # that this loop has finished since the start of the cell
    doubts: tuple[str, ...]  # sentences on what may keep a resume from being exact
    is_exact: bool  # The loops' iterators can be stored with their places.
    has_trained: bool  # The cell has taken an optimizer step.

    @property
    def where(self) -> str:
        place = f"the end of iteration {self.iterations:,}" if self.iterations else "the start"
        return f"{place} of the loop in line {self.line}"
