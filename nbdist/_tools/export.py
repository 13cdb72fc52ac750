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
from .._serialize import definitions, global_names
from .._variables.ledger import RANK_NAMES
from .._variables.ordinary_cells import Ordinary
from . import export_slicing
from .export_slicing import Step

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
_SHOWS_NOTHING = re.compile(r"(print|display|get_ipython|nbdist\.\w+)\(")
_MAGIC = re.compile(r"^([ \t]*)(.*get_ipython\(\)\.\w+(\(.*\)))$")


class Distributed(NamedTuple):
    """A cell that succeeded on the ranks."""

    label: str
    python: str
    time: float
    ranks: tuple[int, ...]
    gives: tuple[str, ...]
    push: tuple[str, ...]
    shows: bool  # its last expression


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
    ran: Sequence[Distributed],
    cells: Sequence[Ordinary],
    left_out: Sequence[LeftOut],
    file: str,
    force: bool,
) -> list[str]:
    """Return what could not be exported."""
    if not ran:
        raise BadOption("no distributed cell has succeeded on these ranks, so there is nothing to export")
    source, problems = script(where, options, ran, cells)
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
    where: Placement, options: Options, ran: Sequence[Distributed], cells: Sequence[Ordinary]
) -> tuple[str, list[str]]:
    timed = [(cell.time, step) for cell in cells for step in _statements(cell)]
    timed += [(cell.time, _distributed(cell)) for cell in ran]
    namespace = definitions.main_namespace()
    modules = {name for name, value in namespace.items() if issubclass(type(value), ModuleType)}
    kept, problems = export_slicing.needed(
        [step for _, step in sorted(timed, key=lambda pair: pair[0])], modules, RANK_NAMES
    )
    device = _CUDA if where.device == "cuda" else f'device = torch.device("{where.device}")'
    aliases = "|".join({"nbdist", *(name for name in modules if namespace[name].__name__ == "nbdist")})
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
        if (body := _plain(step, problems, aliases)) == "pass" and step.ranks is None:
            continue
        if step.ranks is not None and len(step.ranks) < where.size:
            body = f"if rank in {list(step.ranks)}:\n{_indented(body)}"
        apart, was_block = was_block or "\n" in body, "\n" in body
        parts.append(f"\n\n# {step.label}\n{body}" if step.label != label else f"\n{body}" if apart else body)
        label = step.label
    body = "\n".join(parts)
    helpers = _REPORT * ("report_metrics" in body) + "\ndisplay = print\n" * bool(re.search(r"\bdisplay\(", body))
    helpers += _SHOW * ("show_result(" in body)
    environment = f"\nos.environ.update({dict(options.env)!r})\n" * bool(options.env)
    threads = f"torch.set_num_threads({options.threads})\n" * bool(options.threads)
    settings = {"device": device, "backend": where.torch_backend, "environment": environment, "threads": threads}
    opening = _OPENING.format(size=where.size, **settings)
    if re.search(r"\binit_process_group\(", body):  # the cells' own call would be a second one
        helpers += "\ninit_process_group = dist.init_process_group = lambda *args, **kwargs: None\n"
        helpers += "destroy_process_group = dist.destroy_process_group = lambda *args: None\n"
    return f"{opening}{helpers and chr(10)}{helpers}{body}\n\ndist.destroy_process_group()\n", problems


def _distributed(cell: Distributed) -> Step:
    line = len(cell.python) - len(cell.python.lstrip("\n")) + 1
    python = _untimed(cell.python.strip("\n"))
    python = _showing_result(python) if cell.shows else python
    return Step(cell.label, line, python, cell.ranks, frozenset(cell.gives), frozenset(cell.push))


def _showing_result(python: str) -> str:
    last = next(reversed(ast.parse(python).body), None)
    if not isinstance(last, ast.Expr) or ipython.ends_with_semicolon(python) or _SHOWS_NOTHING.match(ast.unparse(last)):
        return python
    return _replaced(python, last, "show_result(({}))" if isinstance(last.value, ast.Tuple) else "show_result({})")


def _replaced(python: str, node: ast.stmt, template: str) -> str:
    lines = python.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    stop = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
    whole = b"".join(lines)
    return whole[:start].decode() + template.format(whole[start:stop].decode()) + whole[stop:].decode()


def _without_nbdist(python: str) -> str:
    """Its imports go. What was imported under another name is written out, to be exported or named like the rest."""
    nodes = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.ImportFrom) and node.module == "nbdist":
            kept = [f"{one.asname or one.name} = nbdist.{one.name}" for one in node.names if one.name != "*"]
        elif isinstance(node, ast.Import) and any(one.name == "nbdist" for one in node.names):
            kept = [f"import {ast.unparse(one)}" for one in node.names if one.name != "nbdist"]
        else:
            continue
        python = _replaced(python, node, "; ".join(kept) or "pass")
    return python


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
            yield Step(cell.label, first, source, trouble=cell.trouble)


def _untimed(python: str) -> str:
    """`%time` and `%%time` only wrap code."""
    lines = []
    for line in python.split("\n"):
        if (match := _MAGIC.match(line)) and re.match(r"get_ipython\(\)\.run_\w+_magic\('time',", match[2]):
            line = textwrap.indent(global_names.to_python(ast.literal_eval(match[3])[-1]).strip("\n"), match[1])
        lines.append(line)
    return "\n".join(lines)


def _plain(step: Step, problems: list[str], aliases: str) -> str:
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
