"""`%distributed export`: the notebook's work as a script for plain torchrun."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._base.errors import BadOption
from .._compat import ipython
from .._environment.options import Options
from .._environment.placement import Placement
from .._serialize import global_names
from .._variables import notebook_objects
from .._variables.ordinary_cells import Ordinary
from .._variables.trail import Trail
from . import export_slicing
from .export_flow import Flow
from .export_sides import Sides
from .export_steps import ScriptStep

_OPENING = '''"""Exported from a notebook. Run it with: torchrun --standalone --nproc-per-node {size} FILE"""

import os
{environment}
import torch
import torch.distributed as dist

rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
{device}
dist.init_process_group("{backend}")
{threads}'''
_CUDA = 'device = torch.device("cuda", local_rank % torch.cuda.device_count())\ntorch.cuda.set_device(device)'
_REPORT = """
def report_metrics(**values):
    print(f"rank {rank}:", *(f"{name}={value}" for name, value in values.items()))
"""
_SHOW = """
def show_result(value):
    if value is not None:
        print(f"rank {rank}: {value!r}")
"""
_SWAP = """
def get_random_state():
    import random, numpy
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(){get_cuda}


def swap_random_state():
    \"""The notebook drew its random numbers apart from the ranks'.\"""
    import random, numpy
    global other_random_state
    state, other_random_state = other_random_state, get_random_state()
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2]){set_cuda}


other_random_state = get_random_state()
"""
_OWN_GROUP = """
init_process_group = dist.init_process_group = lambda *args, **kwargs: None
destroy_process_group = dist.destroy_process_group = lambda *args: None
"""
_DISTRIBUTED = re.compile(r"run_cell_magic\(\\*'distributed")
_SHOWS_NOTHING = re.compile(r"(print|display|get_ipython|nbdist\.\w+)\(")
_MAGIC = re.compile(r"^([ \t]*)(.*?get_ipython\(\)\.\w+(\(.*\)))$")


class CellOnRanks(NamedTuple):
    """A cell that succeeded on the ranks."""

    label: str
    python: str
    time: float
    ranks: tuple[int, ...]
    gives: tuple[str, ...]
    push: tuple[str, ...]
    shows: bool  # whether the value of its last expression was shown


class LeftOut(NamedTuple):
    """Something that changed the ranks' variables, and that neither a script nor a replay repeats."""

    label: str
    time: float
    reason: str

    def __str__(self) -> str:
        return f"{self.label} {self.reason}"


def write(
    where: Placement,
    options: Options,
    ran: Sequence[CellOnRanks],
    cells: Sequence[Ordinary],
    trail: Trail,
    left_out: Sequence[LeftOut],
    file: str,
    force: bool,
) -> list[str]:
    """Write the script to `file`. Return a description of each thing that could not be exported."""
    if not ran:
        raise BadOption("no distributed cell has succeeded on these ranks, so there is nothing to export")
    source, problems = script(where, options, ran, cells, trail)
    problems = [*dict.fromkeys(map(str, left_out)), *problems]
    source = "".join(f"# Not exported: {' '.join(problem.split())}\n" for problem in problems) + source
    try:
        with open(Path(file).expanduser(), "w" if force else "x", encoding="utf-8") as target:
            target.write(source)
    except FileExistsError:
        raise BadOption(f"{file} exists; add --force to overwrite it") from None
    except OSError as error:
        raise BadOption(f"cannot write {file}: {error.strerror}") from None
    return problems


def script(
    where: Placement, options: Options, ran: Sequence[CellOnRanks], cells: Sequence[Ordinary], trail: Trail
) -> tuple[str, list[str]]:
    """Return the script, and the reasons for which it may give other values than the notebook did."""
    steps = [step for cell in cells for step in _statements(cell)]
    steps += [_distributed(cell, trail) for cell in ran]
    steps.sort(key=lambda step: step.time)
    namespace = notebook_objects.visible()
    flow = Flow(steps, namespace)
    end = max(cell.time for cell in ran)
    kept = export_slicing.needed([step for step in steps if step.time <= end], flow, trail)
    problems = list(export_slicing.problems(kept, flow, trail, namespace))

    modules = {name: value for name, value in namespace.items() if type(value) is ModuleType}
    aliases = "|".join({"nbdist", *(name for name, module in modules.items() if module.__name__ == "nbdist")})
    body = _body([step for step in kept if not step.trouble], flow, where.size, problems, aliases)
    source = f"{_opening(where, options)}{_helpers(body, where)}{body}\n\ndist.destroy_process_group()\n"
    return source, list(dict.fromkeys(problems))


def _opening(where: Placement, options: Options) -> str:
    device = _CUDA if where.device == "cuda" else f'device = torch.device("{where.device}")'
    environment = f"\nos.environ.update({dict(options.env)!r})\n" if options.env else ""
    threads = f"torch.set_num_threads({options.threads})\n" if options.threads else ""
    return _OPENING.format(
        size=where.size, backend=where.torch_backend, device=device, environment=environment, threads=threads
    )


def _helpers(body: str, where: Placement) -> str:
    """Return the definitions that `body` needs in the place of IPython and nbdist."""
    helpers = []
    if "report_metrics" in body:
        helpers.append(_REPORT)
    if re.search(r"\bdisplay\(", body):
        helpers.append("\ndisplay = print\n")
    if "show_result(" in body:
        helpers.append(_SHOW)
    if "swap_random_state(" in body and where.device == "cuda":
        set_cuda = "\n    torch.cuda.set_rng_state(state[3])"
        helpers.append(_SWAP.format(get_cuda=", torch.cuda.get_rng_state()", set_cuda=set_cuda))
    elif "swap_random_state(" in body:
        helpers.append(_SWAP.format(get_cuda="", set_cuda=""))
    if re.search(r"\binit_process_group\(", body):  # The cells' own call would be a second one.
        helpers.append(_OWN_GROUP)
    return "".join(f"\n{helper}" for helper in helpers)


def _body(steps: Sequence[ScriptStep], flow: Flow, size: int, problems: list[str], aliases: str) -> str:
    """Join the steps into source code that every rank runs, and add to `problems` what cannot be translated.

    The notebook and the ranks were separate processes, and in the script they are one. So `Sides` keeps their variables
    apart, and the random state is swapped whenever the side that draws numbers changes.
    """
    sides = Sides(steps, flow, size)
    parts = sides.after(None)
    label = None
    was_block = False
    has_notebooks_random_state = False
    for step in steps:
        source = _plain(step, problems, aliases)
        if source == "pass" and step.ranks is None and not sides.after(step):
            continue
        if step.ranks is not None and len(step.ranks) < size:
            source = f"if rank in {list(step.ranks)}:\n{_indented(source)}"

        lines = [*sides.before(step), source, *sides.after(step)]
        effects = flow.effects[step]
        if step.ranks is not None:
            must_swap = has_notebooks_random_state
        else:
            must_swap = not has_notebooks_random_state and bool(effects.draws or effects.seeds)
        if must_swap:
            lines.insert(0, "swap_random_state()")
            has_notebooks_random_state = not has_notebooks_random_state

        is_block = "\n" in source
        if step.label != label:
            parts.append(f"\n\n# {step.label}")
        elif is_block or was_block:
            parts.append("")
        parts += lines
        label = step.label
        was_block = is_block
    return "\n".join(parts)


def _distributed(cell: CellOnRanks, trail: Trail) -> ScriptStep:
    line = len(cell.python) - len(cell.python.lstrip("\n")) + 1
    python = _untimed(cell.python.strip("\n"))
    if cell.shows:
        python = _showing_result(python)
    uses = trail.uses.get(cell.time, {})
    return ScriptStep(
        label=cell.label,
        line=line,
        source=python,
        time=cell.time,
        ranks=cell.ranks,
        uses=uses,
        pulls=frozenset(cell.gives),
        pushed=frozenset(cell.push),
    )


def _showing_result(python: str) -> str:
    """Make the code print the value of its last expression, as a cell would."""
    last = next(reversed(ast.parse(python).body), None)
    if not isinstance(last, ast.Expr) or ipython.ends_with_semicolon(python) or _SHOWS_NOTHING.match(ast.unparse(last)):
        return python
    return _replaced(python, last, "show_result(({}))" if isinstance(last.value, ast.Tuple) else "show_result({})")


def _replaced(python: str, node: ast.stmt, template: str) -> str:
    """Put `template` in the place of a statement, whose source fills its `{}`. `ast` counts columns in bytes."""
    lines = python.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    stop = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
    whole = b"".join(lines)
    return whole[:start].decode() + template.format(whole[start:stop].decode()) + whole[stop:].decode()


def _without_nbdist(python: str) -> str:
    """Remove the imports of nbdist. `from nbdist import x` becomes `x = nbdist.x`, which `_plain` can recognize."""
    nodes = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.ImportFrom) and node.module == "nbdist":
            aliases = [alias for alias in node.names if alias.name != "*"]
            kept = [f"{alias.asname or alias.name} = nbdist.{alias.name}" for alias in aliases]
        elif isinstance(node, ast.Import) and any(alias.name == "nbdist" for alias in node.names):
            kept = [f"import {ast.unparse(alias)}" for alias in node.names if alias.name != "nbdist"]
        else:
            continue
        python = _replaced(python, node, "; ".join(kept) or "pass")
    return python


def _statements(cell: Ordinary) -> Iterator[ScriptStep]:
    """Yield a step for each top-level statement of an ordinary cell, as it was written where that is possible."""
    python = _untimed(cell.python)
    lines = python.split("\n")
    body = ast.parse(python).body
    for index, node in enumerate(body):
        first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
        others = body[:index] + body[index + 1 :]
        if any(_overlaps(other, first, node.end_lineno or 0) for other in others):  # as in `a = 1; b = 2`
            source = ast.unparse(node)
        else:
            source = "\n".join(lines[first - 1 : node.end_lineno])
        if not _DISTRIBUTED.search(source) and "__future__" not in source:
            yield ScriptStep(cell.label, first, source, cell.time, trouble=cell.trouble, draws=cell.draws)


def _overlaps(node: ast.stmt, first_line: int, last_line: int) -> bool:
    return node.lineno <= last_line and first_line <= (node.end_lineno or 0)


def _untimed(python: str) -> str:
    """Replace `%time`, `%%time` and `%%capture` with the code that they wrap."""
    lines = []
    for line in python.split("\n"):
        match = _MAGIC.match(line)
        if match and re.match(r"get_ipython\(\)\.run_\w+_magic\('(time|capture)',", match[2]):
            wrapped = global_names.to_python(ast.literal_eval(match[3])[-1])
            line = textwrap.indent(_untimed(wrapped).strip("\n"), match[1])
        lines.append(line)
    return "\n".join(lines)


def _plain(step: ScriptStep, problems: list[str], aliases: str) -> str:
    """Return the step's source without IPython and nbdist, and add to `problems` what has no plain equivalent.

    `aliases` is a regular expression for the names under which nbdist was imported.
    """
    lines = []
    for number, line in enumerate(_without_nbdist(step.source).split("\n"), step.line):
        line = re.sub(rf"\b({aliases})\.report\b", "report_metrics", line)
        line = re.sub(rf"\b({aliases})\.snapshot\(\)", "None", line)
        if match := _MAGIC.match(line):
            problems.append(f"{step.label}, line {number}: a magic or shell command, {match[3][:80]}")
            line = f"{match[1]}pass  # {match[2]}"
        elif re.search(rf"\b({aliases})\.\w", line.partition("#")[0]):
            problems.append(f"{step.label}, line {number}: it uses nbdist")
        lines.append(line)
    for node in step.running_nodes:
        if isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith):
            problems.append(f"{step.label}, line {step.line + node.lineno - 1}: `await` outside a function")
    return "\n".join(lines)


def _indented(source: str) -> str:
    """Indent code by one level. Lines inside a string stay as they are, or its value would change."""
    inside_strings: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            inside_strings.update(range(node.lineno + 1, (node.end_lineno or 0) + 1))
    lines = []
    for number, line in enumerate(source.split("\n"), 1):
        if line and number not in inside_strings:
            line = f"    {line}"
        lines.append(line)
    return "\n".join(lines)
