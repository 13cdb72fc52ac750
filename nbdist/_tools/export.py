"""`%distributed export`: the notebook's work as a script for plain torchrun."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._base.errors import BadOption
from .._environment.placement import Placement
from .._serialize import definitions, global_names
from .._variables.ledger import RANK_NAMES
from .._variables.ordinary_cells import Ordinary
from . import export_slicing
from .export_slicing import Step

_OPENING = '''"""Exported from a notebook. Run it with: torchrun --standalone --nproc-per-node {size} FILE"""

import os

import torch
import torch.distributed as dist

rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
{device}
dist.init_process_group("{backend}")
'''
_CUDA = 'device = torch.device("cuda", local_rank % torch.cuda.device_count())\ntorch.cuda.set_device(device)'
_REPORT = """
def report_metrics(**values):
    print(f"rank {rank}:", *(f"{name}={value}" for name, value in values.items()))
"""
_MAGIC = re.compile(r"^([ \t]*)(.*get_ipython\(\)\.\w+(\(.*\)))$")


class Distributed(NamedTuple):
    """A cell that succeeded on the ranks."""

    label: str
    python: str
    time: float
    ranks: tuple[int, ...]
    gives: tuple[str, ...]
    push: tuple[str, ...]


def write(where: Placement, ran: Sequence[Distributed], cells: Sequence[Ordinary], file: str, force: bool) -> list[str]:
    """Return what could not be exported."""
    if not ran:
        raise BadOption("no distributed cell has succeeded on these ranks, so there is nothing to export")
    source, problems = script(where, ran, cells)
    try:
        with open(Path(file).expanduser(), "w" if force else "x", encoding="utf-8") as target:
            target.write(source)
    except FileExistsError:
        raise BadOption(f"{file} exists; add --force to overwrite it") from None
    except OSError as error:
        raise BadOption(f"cannot write {file}: {error.strerror}") from None
    return problems


def script(where: Placement, ran: Sequence[Distributed], cells: Sequence[Ordinary]) -> tuple[str, list[str]]:
    timed = [(cell.time, step) for cell in cells for step in _statements(cell)]
    timed += [(cell.time, _distributed(cell)) for cell in ran]
    namespace = definitions.main_namespace()
    modules = {name for name, value in namespace.items() if issubclass(type(value), ModuleType)}
    kept, problems = export_slicing.needed(
        [step for _, step in sorted(timed, key=lambda pair: pair[0])], modules, RANK_NAMES
    )
    device = _CUDA if where.device == "cuda" else f'device = torch.device("{where.device}")'
    parts, label, was_block = [], None, False
    defined, written = {*RANK_NAMES, "torch", "dist", "os", "nbdist", "get_ipython", "display"}, set[str]()
    defined = defined.union(*(step.bound() for step in kept))
    for step in kept:
        for name in sorted((step.cell.reads.keys() - defined) & namespace.keys()):
            if not name.startswith("__"):
                problems.append(f"{step.label}, line {step.line}: no cell that succeeded defines `{name}`")
        for name in sorted(step.pushed & written):
            problems.append(f"{step.label}, line 1: --push puts the notebook's `{name}` back, which a script cannot")
        defined |= step.cell.reads.keys()
        written = written - step.bound() if step.ranks is None else written | step.bound() | step.touched(modules)
        body = _plain(step, problems)
        if step.ranks is not None and len(step.ranks) < where.size:
            body = f"if rank in {list(step.ranks)}:\n{_indented(body)}"
        apart, was_block = was_block or "\n" in body, "\n" in body
        parts.append(f"\n\n# {step.label}\n{body}" if step.label != label else f"\n{body}" if apart else body)
        label = step.label
    body = "\n".join(parts)
    helpers = _REPORT * ("report_metrics(" in body) + "\ndisplay = print\n" * bool(re.search(r"\bdisplay\(", body))
    opening = _OPENING.format(size=where.size, device=device, backend=where.torch_backend)
    if re.search(r"\binit_process_group\(", body):  # the cells' own call would be a second one
        helpers += "\ninit_process_group = dist.init_process_group = lambda *args, **kwargs: None\n"
        helpers += "destroy_process_group = dist.destroy_process_group = lambda *args: None\n"
    flagged = "".join(f"# Not exported: {problem}\n" for problem in problems)
    return f"{flagged}{opening}{helpers and chr(10)}{helpers}{body}\n\ndist.destroy_process_group()\n", problems


def _distributed(cell: Distributed) -> Step:
    line = len(cell.python) - len(cell.python.lstrip("\n")) + 1
    return Step(
        cell.label, line, _untimed(cell.python.strip("\n")), cell.ranks, frozenset(cell.gives), frozenset(cell.push)
    )


def _statements(cell: Ordinary) -> Iterator[Step]:
    python = _untimed(cell.python)
    lines, body = python.split("\n"), ast.parse(python).body
    for index, node in enumerate(body):
        first = min([node.lineno, *(one.lineno for one in getattr(node, "decorator_list", ()))])
        shares_a_line = any(
            other.lineno <= (node.end_lineno or 0) and first <= (other.end_lineno or 0)
            for other in body[:index] + body[index + 1 :]
        )
        source = ast.unparse(node) if shares_a_line else "\n".join(lines[first - 1 : node.end_lineno])
        if "get_ipython().run_cell_magic('distributed'" not in source and "__future__" not in source:
            yield Step(cell.label, first, source)


def _untimed(python: str) -> str:
    """`%time` and `%%time` only wrap code."""
    lines = []
    for line in python.split("\n"):
        if (match := _MAGIC.match(line)) and re.match(r"get_ipython\(\)\.run_\w+_magic\('time',", match[2]):
            line = textwrap.indent(global_names.to_python(ast.literal_eval(match[3])[-1]).strip("\n"), match[1])
        lines.append(line)
    return "\n".join(lines)


def _plain(step: Step, problems: list[str]) -> str:
    lines = []
    for number, line in enumerate(step.source.split("\n"), step.line):
        line = re.sub(r"\bnbdist\.report\(", "report_metrics(", line)
        if match := _MAGIC.match(line):
            problems.append(f"{step.label}, line {number}: a magic or shell command, {match[3][:80]}")
            line = f"{match[1]}pass  # {match[2]}"
        elif line.strip() == "import nbdist":
            line = line.replace("import nbdist", "pass")
        elif re.search(r"\bnbdist\.\w|\bfrom nbdist\b", line.partition("#")[0]):
            problems.append(f"{step.label}, line {number}: it uses nbdist")
        lines.append(line)
    for node in export_slicing.outside_functions(step.tree):
        if isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith):
            problems.append(f"{step.label}, line {step.line + node.lineno - 1}: `await` outside a function")
    return "\n".join(lines)


def _indented(source: str) -> str:
    """Lines inside a string stay as they are."""
    strings = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant | ast.JoinedStr)]
    inside = {line for node in strings for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    return "\n".join(
        line if number in inside or not line else f"    {line}" for number, line in enumerate(source.split("\n"), 1)
    )
