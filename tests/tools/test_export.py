import os
import random
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from support import NO_GPU, Kernel


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    """An export draws on every cell that the kernel has run, so the tests of other files must not share this one."""
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.run("import torch._dynamo\n%load_ext nbdist")
        yield kernel


def torchrun(folder, size, script):
    """With nbdist out of reach."""
    (folder / "nbdist.py").write_text("raise ImportError('the script must not need nbdist')")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        "--standalone",
        "--local-addr=127.0.0.1",
        script,
    ]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | NO_GPU | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr + (folder / script).read_text()
    return done.stdout


@pytest.mark.long
def test_the_exported_quickstart_trains_to_the_same_weights(new_kernel):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/quickstart.ipynb", 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    for source in sources[: sources.index("%distributed stop")]:
        new_kernel.run(source.replace("-n 4", "-n 4 --threads 1"))
    new_kernel.run("%%distributed --ranks 0\ntorch.save(model.state_dict(), 'weights.pt')")
    assert new_kernel.run("%distributed export train.py").text == "Wrote `train.py`."
    (weights := new_kernel.folder / "weights.pt").rename(expected := new_kernel.folder / "expected.pt")
    torchrun(new_kernel.folder, 4, "train.py")
    torch.testing.assert_close(torch.load(weights), torch.load(expected), rtol=0, atol=0)


def test_only_what_the_ranks_depend_on_is_exported(new_kernel):
    kernel = new_kernel
    kernel.run(
        "import math; unrelated = 1\ncfg = {'k': 1}\nrank = 9\n\n@(lambda f: f)\ndef f(x):  # kept\n    return x * scale + cfg['k']"
    )
    kernel.run("%load_ext nbdist\nscale = 2\nprint(cfg); import weakref; dead = weakref.proxy(set())")
    kernel.run("%%distributed --pull total\n%time total = [f(rank)]")
    kernel.fail("%%distributed\nfailed = 1 / 0")
    kernel.run("scale = 3; cfg.update(k=math.floor(5.5)); total.append(100)")
    kernel.run("%%distributed --ranks 1\ntext = '''a\nb'''\nprint(total, f(1), repr(text))\n!echo {text!r}")
    said = kernel.run("%distributed export 'my script.py'").text
    assert said.count("Not exported") == 1 and "Cell In[6], line 5: a magic or shell command" in said
    source = (kernel.folder / "my script.py").read_text()
    assert "# kept" in source and not any(
        word in source for word in ("unrelated", "failed", "print(cfg)", "100", "rank = 9")
    )
    assert "[3] 8 'a\\nb'" in torchrun(kernel.folder, 2, "my script.py")

    (kernel.folder / "my script.py").write_text("precious")
    assert "--force" in kernel.fail("%distributed export 'my script.py'").error["evalue"]
    assert (kernel.folder / "my script.py").read_text() == "precious"
    kernel.run("derived = len(total)\nglobals()['conjured'] = 1")
    kernel.run("%%distributed\nderived + conjured")
    said = kernel.run("%distributed export 'my script.py' --force").text
    assert "line 1: `total` is the notebook's copy" in said and "defines `conjured`" in said


def test_export_and_replay_name_what_they_leave_out(kernel):
    def number(cell):
        return cell.reply["execution_count"]

    other = kernel.run("%%distributed -n 1 --pull foreign\nforeign = 5")
    kernel.run("import nbdist as nb, os\nfrom nbdist import report\nsizes = [1]")
    broken = kernel.fail("sizes.append(2); 1 / 0")
    kernel.fail("unused = 1; 1 / 0")
    first = kernel.run(
        "%%distributed -n 2 --threads 3 --env 'WORD=a \"b\"'\nlog = [*sizes]; nb.report(a=1); report(b=2)"
    )
    failed = kernel.fail("%%distributed\nlog.append(3); 1 / 0")
    stopped = kernel.start("%%distributed\nlog.append(4); print('begun'); __import__('time').sleep(600)")
    kernel.wait(lambda: stopped.has_sent("begun\\n"))
    kernel.manager.interrupt_kernel()
    kernel.finish(stopped)
    last = kernel.run("%%distributed\nlog, os.environ['WORD'], torch.get_num_threads()  # é")
    kernel.run("%%distributed\nforeign")
    said = kernel.run("%distributed export all.py").text
    for cell, words in (
        (other, "gave the notebook `foreign`"),
        (broken, "failed in the notebook"),
        (failed, "failed"),
        (stopped, "was interrupted"),
    ):
        assert f"Not exported: Cell In[{number(cell)}] {words}" in said
    assert said.count("in the notebook") == 1
    cells = f"--cells {number(first)},{number(stopped)}-{number(last)}"
    assert "foreign" not in kernel.run(f"%distributed export some.py {cells}").text
    assert """rank 1: ([1], 'a "b"', 3)""" in torchrun(kernel.folder, 2, "some.py")
    (kernel.folder / "nbdist.py").unlink()
    assert "--cells names no cell" in kernel.fail("%distributed restart --replay --cells 99999").error["evalue"]
    said = kernel.run(f"%distributed restart --replay {cells}").text
    assert said.count("Replaying Cell") == 2 and said.count("Not replayed") == 3 and kernel.ranks("log") == [[1, 2]] * 2


def last_values(output):
    """What each rank of a script printed for the cell `"end", ...`."""
    return [line for _, line in sorted(re.findall(r"rank (\d): (\('end'.*?'\.'\))", output))]


def export_and_compare(kernel, probe, name="a.py"):
    """Return the problems that export names, and whether the script gives the ranks' values."""
    expected = list(map(repr, kernel.ranks(f"'end', {probe}, '.'")))
    said = kernel.run(f"%distributed export {name} --force").text
    if "Not exported" in said:
        return said, None
    try:
        return "", last_values(torchrun(kernel.folder, 2, name)) == expected
    finally:
        (kernel.folder / "nbdist.py").unlink()


def run_cells(kernel, cells):
    for cell in cells:
        kernel.run(cell.replace("R: ", "%%distributed\n"))


def test_a_messy_history_is_exported_with_its_values(new_kernel):
    (new_kernel.folder / "settings.py").write_text("VALUES = {}")
    (new_kernel.folder / "word.txt").write_text("read")
    data = "data = torch.randn(2)"
    cells = [
        "%load_ext nbdist\nimport torch, settings\nfrom torch import nn",
        "torch.manual_seed(0)\nmodel = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 1))",
        "for p in model[0].parameters(): p.requires_grad = False",
        data,
        "torch.rand(3)",
        data,
        "lr = 1.0; world_size = 8; share = 64 // world_size",
        "R: torch.manual_seed(rank); lr = lr * world_size; kept = 'ranks'",
        "small = lr / 10; noise = torch.rand(1); kept = 'notebook'",
        "R: replaced = kept",
        "%distributed undo",
        "def bump():\n    global count\n    count += 1\ncount = 0",
        "bump(); settings.VALUES.update(a=1)",
        "%%capture\nbump()",
        "with open('word.txt') as file: word = file.read()",
    ]
    run_cells(new_kernel, cells)
    probe = "sum(p.numel() for p in model.parameters() if p.requires_grad), data.tolist(), noise.item(), "
    probe += "torch.rand(1).item(), lr, small, share, kept, count, settings.VALUES, word"
    assert export_and_compare(new_kernel, probe) == ("", True)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["torch.seed(); x = torch.rand(2)"], "with no seed"),
        (["log = [1]; alias = log", "R: log.append(2)", "x = len(alias)"], "`alias` lacked the ranks' changes"),
        (["x = [1]", "R: x.append(2)", "%%distributed --push x\npass"], "--push puts"),
    ],
)
def test_export_names_why_the_script_would_differ(kernel, cells, reason):
    run_cells(kernel, cells)
    assert reason in export_and_compare(kernel, "str(x)")[0]


def test_looking_at_pulled_values_stays_out_of_the_script(kernel):
    cells = [
        "data = torch.ones(1, 1)",
        "%%distributed --pull net\nnet = nn.Linear(1, 1); net(data)",
        "net.eval(); seen = net(data)",
    ]
    cells += ["import nbdist\ndef draw(): return torch.rand(1).numel()", "seen = draw(), nbdist.launch(draw, n=1)"]
    cells += ["class Limits: pass", "for cls in [Limits]: cls.sizes = []", "Limits.sizes.append(3)"]
    run_cells(kernel, cells)
    assert export_and_compare(kernel, "data.tolist(), draw(), Limits.sizes") == ("", True)
    assert "seen" not in (kernel.folder / "a.py").read_text()


IN_NOTEBOOK = [
    "{n} = {m} + {k}",
    "{n} += len({a})",
    "{n} = random.randrange(99)",
    "random.random()",
    "{a} = [{n}]",
    "{a} = {b}",
    "{a} = {b} + [{k}]",
    "{a}.append({n})",
    "for item in ({a}, {b}): item[0] += 1",
    "grow({a})",
    "box['{a}'] = {b}",
    "for item in box.values(): item.append({k})",
    "if {n} % 2: {m} = {k}",
    "print({a}, {n})",
]
ON_RANKS = [
    "{n} = {m} * world_size + rank",
    "total += {n} + sum({a})",
    "total += random.randrange(99)",
    "{a} = {b} + [rank]",
    "held = {a}",
    "total += sum(held) + scaled()",
    "if rank: {n} = {k}",
]
MESSY = [
    "R: {a}.append(rank)",
    "{a}.append({k}); 1 / 0",
    "%%distributed --pull {n}\n{n} += 1",
    "%%distributed --push {n}\npass",
]


def random_history(chance):
    yield "import random; random.seed(1)\nx, y, a, b, box = 1, 2, [1], [2], {}"
    yield "def grow(items): items.append(y)\ndef scaled(): return 3 * x"
    yield "R: random.seed(rank); total = 0; held = []"
    kinds = [
        IN_NOTEBOOK,
        [f"R: {cell}" for cell in ON_RANKS],
        [f"%%distributed --ranks 1\n{cell}" for cell in ON_RANKS],
    ]
    for _ in range(20):
        (kind,) = chance.choices([*kinds, ["%distributed undo"], MESSY], [24, 12, 3, 3, 1])
        numbers, lists = chance.sample("xy", 2), chance.sample("ab", 2)
        yield chance.choice(kind).format(n=numbers[0], m=numbers[1], a=lists[0], b=lists[1], k=chance.randrange(9))


def test_random_histories_are_exported_with_their_values_or_a_reason(new_kernel):
    """All scripts run in one torchrun, each with fresh globals. NBDIST_HISTORIES asks for more of them."""
    kernel = new_kernel
    kernel.run("%load_ext nbdist")
    count = int(os.environ.get("NBDIST_HISTORIES", 12))
    expected = {}
    for seed in range(count):
        kernel.run("%distributed restart" if seed else "pass")
        for cell in random_history(random.Random(seed)):
            kernel.finish(kernel.start(cell.replace("R: ", "%%distributed\n")))
        probe = f"%%distributed -o values\n'end', {seed}, globals().get('total'), x, y, a, b, box, '.'"
        # The first try may meet a conflict, and the second a name that an undo took away.
        if all(kernel.finish(kernel.start(probe)).error for _ in range(2)):
            continue
        if "Not exported" not in kernel.run(f"%distributed export {seed}.py").text:
            expected[seed] = kernel.value("list(map(repr, values))")
    assert len(expected) > count / 3

    (kernel.folder / "all.py").write_text(
        "import runpy, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.init_process_group = dist.destroy_process_group = lambda *_: None\n"
        f"for seed in {list(expected)}: runpy.run_path(f'{{seed}}.py')\n"
    )
    printed = last_values(torchrun(kernel.folder, 2, "all.py"))
    for seed, values in expected.items():
        ours = [line for line in printed if line.startswith(f"('end', {seed},")]
        assert ours == values, (kernel.folder / f"{seed}.py").read_text()
