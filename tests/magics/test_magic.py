"""The magics, through a real ipykernel."""

import re

import IPython
import pytest
from support import is_gone

from nbdist._magics import arguments


def pids(kernel, options=""):
    return kernel.ranks("import os; os.getpid()", options)


def test_every_rank_is_ready(kernel):
    body = """
        import os
        total = torch.tensor(rank + 1); dist.all_reduce(total)
        rank, local_rank, world_size, str(device), total.item(), nbdist.__name__, __name__, [
            os.environ[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "WORLD_SIZE",
            "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_NAME", "MASTER_ADDR")]
    """
    environment = [[str(r)] * 3 + ["0", "3", "3", "3", "1", "default", "127.0.0.1"] for r in range(3)]
    assert kernel.ranks(body, "-n 3") == [(r, r, 3, "cpu", 6, "nbdist", "__main__", environment[r]) for r in range(3)]


def test_earlier_work_in_the_notebook_does_no_harm(kernel):
    kernel.run("w = torch.ones(300, 300, requires_grad=True)\n(w @ w).sum().backward()")
    assert kernel.ranks("w.grad = None; (w @ w).sum().backward(); w.grad[0, 0].item()") == [600, 600]


def test_edited_code_is_used(kernel):
    for factor in (2, 3):
        kernel.run(
            f"def helper(x): return x * {factor}\nclass Net(nn.Module):\n  def forward(self, x): return helper(x) + {factor}"
        )
        assert kernel.ranks("Net()(rank)") == [factor, 2 * factor]


def test_a_pulled_model_outlives_the_ranks(kernel):
    kernel.run(
        "from torch.nn.parallel import DistributedDataParallel as DDP\nclass Net(nn.Linear): pass\nmodel = Net(1, 1)"
    )
    kernel.run("%%distributed --pull model\nmodel = DDP(model); model.module.bias.data.fill_(5)")
    kernel.run("model.eval()")
    assert kernel.ranks("type(model).__name__, model.training") == [("DistributedDataParallel", True)] * 2
    assert (
        kernel.ranks("type(model).__name__, model.training", "--push model") == [("DistributedDataParallel", False)] * 2
    )
    kernel.run("%distributed stop")
    assert kernel.value("(type(model) is Net, model(torch.zeros(1)).item())") == (True, 5)


def test_deleting_a_pulled_copy_spares_the_ranks(kernel):
    kernel.run("trained = [0]")
    kernel.run("%%distributed --pull trained\ntrained.append(rank)")
    kernel.run("del trained")
    assert kernel.ranks("trained") == [[0, 0], [0, 1]]


def test_a_cell_may_only_pull(kernel):
    kernel.run("%%distributed\nmine = [rank]")
    kernel.run("%%distributed --ranks 1 --pull mine")
    assert kernel.value("mine") == [1]


def test_options_that_keep_ranks_from_starting_do_not_stick(kernel):
    assert kernel.fail("%%distributed --env GLOO_SOCKET_IFNAME=nope\n1").error["ename"] == "RankCrashed"
    assert kernel.ranks("rank") == [0, 1]


def test_stop_and_start_at_once(kernel):
    first = pids(kernel)
    kernel.run("%distributed stop\n%distributed start -n 2\n%distributed stop\n%distributed start -n 2")
    assert all(map(is_gone, first)) and kernel.ranks("dist.barrier(); rank") == [0, 1]


def test_a_lock_is_named_only_if_read(kernel):
    kernel.run("import threading, types\nread, unread = (types.SimpleNamespace(guard=threading.Lock()) for _ in 'ab')")
    cell = kernel.fail("%%distributed\nread")
    assert (
        cell.error["ename"] == "TransferError" and "`read.guard`" in cell.traceback and "unread" not in cell.traceback
    )
    assert kernel.ranks("rank") == [0, 1]


def test_a_large_tensor_is_sent_once_and_a_change_is_seen(kernel):
    kernel.run("big = torch.ones(125_000_000); view = big.numpy()")
    cells = [kernel.run("%%distributed\nbig[-1].item()") for _ in range(3)]
    assert ["Sent `big`" in cell.text for cell in cells] == [True, False, False]
    kernel.run("view[-1] = 7")
    assert kernel.ranks("big[-1].item()") == [7, 7]


def test_huge_errors_and_values_are_cut_only_in_the_display(kernel):
    kernel.run("%%distributed -o got --ranks 0\ntorch.ones(50_000_000), 'y' * 5_000_000")
    assert kernel.value("(got[0][0].sum().item(), len(got[0][1]))") == (50_000_000, 5_000_000)
    cell = kernel.fail("%%distributed\nraise ValueError('x' * 5_000_000)")
    assert "characters cut" in cell.traceback and len(str(cell.error)) < 100_000
    assert kernel.value("len(str(__import__('sys').last_value.__cause__))") == 5_000_000


def test_worlds_are_kept_by_their_shape(kernel):
    kernel.run("%%distributed -n 2\nmine = 'two'")
    assert "world of 2 still holds" in kernel.run("%%distributed -n 4\nmine = 'four'").text
    assert kernel.ranks("mine") == ["four"] * 4
    kernel.run("import nbdist\nfound = nbdist.launch(lambda: mine, n=2)")
    assert kernel.value("(list(found), len(nbdist.current().status()))") == (["two"] * 2, 4)
    assert (
        kernel.ranks("mine, torch.get_num_threads()", "-n 2 --device cpu --backend gloo --threads 3")
        == [("two", 3)] * 2
    )
    assert "needs a GPU" in kernel.fail("%%distributed --device cuda\n1").error["evalue"]
    assert kernel.ranks("mine, torch.get_num_threads()") == [("two", 3)] * 2
    status = kernel.run("%distributed status").text
    assert "2 ranks on cpu with gloo" in status and "Also running: 4 ranks" in status and str(pids(kernel)[1]) in status


def test_pulling_from_one_world_spares_anothers_work(kernel):
    kernel.run("%%distributed -n 2 --pull model\nmodel = [world_size, rank]")
    kernel.run("%%distributed -n 1 --pull model\nmodel = [world_size, rank]")
    assert kernel.ranks("model", "-n 2") == [[2, 0], [2, 1]]


def test_fresh_ranks_end_with_the_cell(kernel):
    kernel.run("%%distributed\nmine = 1")
    fresh = kernel.ranks("import os; 'mine' in globals(), os.getpid()", "--fresh -n 3")
    assert len(fresh) == 3 and all(not has and is_gone(pid) for has, pid in fresh)
    assert kernel.ranks("mine") == [1, 1]


def test_restart_forgets_and_replay_remembers(kernel):
    kernel.run("start = 10")
    kernel.run("%%distributed\nn = start + rank")
    kernel.fail("%%distributed\nn += 100; 1 / 0")
    kernel.run("%%distributed --ranks 1\nn += 1")
    assert "replayed 2 cells" in kernel.run("%distributed restart --replay").text
    assert kernel.ranks("n") == [10, 12]
    kernel.run("%distributed restart")
    assert kernel.ranks("'n' in globals(), start") == [(False, 10)] * 2


def test_assigning_the_same_small_number_again_counts(kernel):
    for _ in range(2):
        kernel.run("step = 0")
        assert kernel.ranks("step += 1; step") == [1, 1]
    kernel.run("%%distributed --pull step\nstep += rank")
    assert kernel.ranks("step") == [1, 2]
    kernel.run("step = 1")
    assert kernel.ranks("step") == [1, 1]


def test_results_do_not_overwrite_the_ranks_variable(kernel):
    kernel.run("%%distributed -o loss\nloss = rank * 2.0\nloss")
    kernel.run("%%distributed -o kept\nloss")
    assert kernel.ranks("loss, kept.aggregate('sum')") == [(0, 2), (2, 2)]


def test_the_body_is_an_ipython_cell(kernel):
    kernel.run("word, n = 'hello', 4")
    cell = kernel.run(
        "%%distributed\nimport asyncio\n!echo {word}-{rank}\n%time m = n * 2\nawait asyncio.sleep(0)\nm + 1"
    )
    assert "[rank 1] hello-1" in cell.text and "Wall time" in cell.text and "[ranks 0-1] 9" in cell.text
    assert kernel.run("%%distributed -o quiet\nn;").outputs == [] and kernel.value("list(quiet)") == [4, 4]
    assert "ZeroDivisionError" in kernel.fail("%%distributed\n%%time\n1 / 0").traceback


def test_a_traceback_shows_the_users_lines_and_none_of_ours(kernel):
    kernel.run("def helper(x):\n    return 1 / x")
    cell = kernel.fail("%%distributed\n\nok = 1\nhelper(1 - rank)")
    here = cell.error["execution_count"]
    assert cell.error["ename"] == "RankError" and cell.traceback.startswith(
        "RankError: rank 1 raised ZeroDivisionError"
    )
    assert re.findall('File "(.*)", line (\\d+)', cell.traceback) == [
        (f"Cell In[{here}]", "4"),
        (f"Cell In[{here - 1}]", "2"),
    ]
    assert "helper(1 - rank)" in cell.traceback and "return 1 / x" in cell.traceback and "nbdist" not in cell.traceback


def test_a_syntax_error_shows_once_and_starts_nothing(kernel):
    cell = kernel.fail("%%distributed\nok = 1\nx = = 2")
    assert cell.error["ename"] == "SyntaxError" and cell.traceback.count("x = = 2") == 1
    assert "nbdist" not in cell.traceback and "run_cell_magic" not in cell.traceback
    assert re.search(r'the cell(:|", line )3', cell.traceback)
    assert "no current world" in kernel.run("%distributed status").text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("-n 0", "from 1 to 256, not 0"),
        ("-n two", "whole number, not 'two'"),
        ("-n 257", "from 1 to 256"),
        ("--nope", "unrecognized arguments: --nope"),
        ("--ranks 2", "no rank 2"),
        ("--ranks 1-0", "ranks such as"),
        ("--show 5", "no rank 5"),
        ("--backend nccl", "NCCL needs a GPU"),
        ("--device tpu", "device must be one of"),
        ("-o 1x", "not a variable name"),
        ("--push absent", "no such variable"),
        ("--env RANK=3", "set by nbdist"),
        ("--env X", "KEY=VALUE"),
        ("--timeout nan", "positive number"),
        ("--ranks '0", "no closing quotation"),
    ],
)
def test_bad_options_get_one_line_before_anything_starts(kernel, options, complaint):
    cell = kernel.fail(f"%%distributed {options}\n1")
    assert cell.error["ename"] == "UsageError" and complaint in cell.text and "\n" not in cell.text
    assert "no current world" in kernel.run("%distributed status").text


def test_untidy_forms_mean_the_same(kernel):
    kernel.run("count = 3")
    for options in ("-n3", "-n=3", "-n {count}", "-n $count", "  -n 3  # it's {not} code"):
        assert kernel.ranks("world_size", options) == [3, 3, 3]
    for options in ('--ranks "0, 2"', "--ranks 0, 2", "--ranks=0,2-2", "--ranks {[0, 2]}"):
        assert kernel.ranks("rank", options) == [0, 2]
    kernel.run("%%distributed -o größe --env 'A=x # y'\r\nimport os\r\nπ = '''é\r\n✓'''\r\nπ + os.environ['A']\r\n")
    assert kernel.value("größe[2]") == "é\n✓x # y"


def test_the_help_explains_every_option(kernel):
    shown = kernel.run("%%distributed?").reply["payload"][0]["data"]["text/plain"]
    for action in arguments.cell_parser()._actions:
        assert action.option_strings[0] in shown and " ".join(action.help.split()[:2]) in shown


@pytest.mark.skipif(IPython.version_info < (8,), reason="its autoreload needs `imp`, which Python 3.12 lacks")
def test_autoreload_reaches_the_ranks(new_kernel):
    (source := new_kernel.folder / "mine.py").write_text("def f(): return 1")
    new_kernel.run("%load_ext nbdist\n%load_ext autoreload\n%autoreload 2\nfrom mine import f")
    assert new_kernel.value("'torch' in __import__('sys').modules") is False
    assert new_kernel.ranks("f()") == [1, 1]
    source.write_text("def f(): return 22")
    cell = new_kernel.run("%%distributed\nf()")
    assert cell.text == "[ranks 0-1] 22"


def test_reloading_the_extension_keeps_the_ranks(kernel):
    before = pids(kernel)
    kernel.run("%reload_ext nbdist")
    assert pids(kernel) == before


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ("%distributed -n 4", "write %distributed start"),
        ("%%distributed start\n1", "one percent sign"),
        ("%distributed strat", "did you mean 'start'"),
        ("# train\n%%distributed\nrank", "must be the cell's first line"),
    ],
)
def test_a_newcomers_slip_gets_advice(kernel, slip, advice):
    cell = kernel.fail(slip)
    assert advice in cell.text and not any(message["msg_type"] == "error" for message in cell.messages)


def test_a_name_that_only_the_ranks_have_gets_a_hint(kernel):
    kernel.run("%%distributed\ntheirs = 1")
    assert "--pull theirs" in kernel.fail("theirs").text and not kernel.fail("nobodys").text


def test_ipythons_inputs_are_skipped_and_no_variable_is(kernel):
    for step in ("a = 1; b = 2", "del a; _i1000 = 3", "a = 4", "%reset -f\nb = 5", "c = 6; del b; b = 7"):
        kernel.run(step)
        found = "sorted(__import__('nbdist._variables.notebook_objects', fromlist='*').visible())"
        listed = "sorted(set(globals()) - set(get_ipython().user_ns_hidden))"
        ours, all_ = kernel.value(f"{found}, {listed}")
        assert set(ours) - {"__builtin__", "_", "__", "___"} == {name for name in all_ if not name.startswith("__")} - {
            "_"
        }
