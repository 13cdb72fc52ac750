import re
import time
from contextlib import suppress
from queue import Empty

import pytest


def test_post_mortem_opens_on_the_first_cause(kernel):
    kernel.run("def divide(by):\n    secret = 40 + rank\n    return 1 / by")
    kernel.fail("%%distributed\ndivide(1 - rank); dist.barrier()")
    cell = kernel.start("%distributed debug", stdin=True)
    assert [kernel.answer(line) for line in ("p secret + 1", "quit")] == ["[rank 1] ipdb> "] * 2
    assert kernel.finish(cell).error is None and "[rank 1] 42" in cell.text and "return" in cell.text
    assert "nbdist/" not in cell.text and kernel.ranks("dist.barrier(); rank") == [0, 1]


def test_breakpoints_take_turns_and_waiting_is_no_deadlock(kernel):
    cell = kernel.start(
        "%%distributed -n 3 -o got\nmine = rank\nif rank: breakpoint()\ndist.barrier()\nmine", stdin=True
    )
    kernel.wait(lambda: cell.has_sent("rank 0 waiting in barrier") or cell.has_sent("dist"))
    prompts = [kernel.answer(line) for line in ("import time; time.sleep(2); mine *= 10", "continue") * 2]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3] and {one[:8] for one in prompts} == {
        "[rank 1]",
        "[rank 2]",
    }
    assert kernel.finish(cell).error is None and kernel.value("list(got)") == [0, 10, 20]


def test_input_is_labelled_and_can_be_interrupted(kernel):
    cell = kernel.start("%%distributed -o got\ninput('name? ')", stdin=True)
    assert {kernel.answer(lambda prompt: f"é{prompt[6]}") for _ in range(2)} == {"[rank 0] name? ", "[rank 1] name? "}
    assert kernel.finish(cell).error is None and kernel.value("list(got)") == ["é0", "é1"]
    cell = kernel.start("%%distributed\ninput()", stdin=True)
    kernel.client.get_stdin_msg(timeout=60)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt" and kernel.ranks("rank") == [0, 1]


@pytest.mark.parametrize("ask", ["input()", "breakpoint()"])
def test_with_no_stdin_a_prompt_fails_at_once(kernel, ask):
    cell = kernel.fail(f"%%distributed\nif rank: {ask}\ndist.barrier()")
    assert "rank 1 raised EOFError: there is no input" in cell.traceback and kernel.ranks("dist.barrier(); rank") == [
        0,
        1,
    ]


def completions(kernel, code):
    reply = kernel.request("complete", code)
    return {code[: reply["cursor_start"]] + match for match in reply["matches"]}


def test_completion_and_help_know_the_ranks_variables(kernel):
    kernel.run("%%distributed\nonly_there = nn.Linear(1, 1)")
    for start, whole in (
        ("only_th", "only_there"),
        ("x = only_there.wei", "x = only_there.weight"),
        ("only_there.bias.", "only_there.bias.grad"),
    ):
        assert f"%%distributed\n{whole}" in completions(kernel, f"%%distributed\n{start}")
    assert "only_there" not in completions(kernel, "only_th")
    assert "affine linear" in kernel.request("inspect", "%%distributed\nonly_there")["data"]["text/plain"]
    assert "affine linear" in kernel.run("%%distributed\nonly_there?").text


def test_completion_answers_while_the_ranks_hold_the_gil(kernel):
    kernel.run("in_notebook = 1")
    kernel.run("%%distributed --background\nsum(range(10**15))")
    assert "%%distributed\nin_notebook" in completions(kernel, "%%distributed\nin_noteb")


def test_auto_and_local(kernel):
    kernel.run("%distributed auto on")
    kernel.run("%%local\nwhere = 'notebook'\n%time timed = 1")
    assert (
        kernel.run("there = rank\nwhere, timed, rank").text
        == "[rank 0] ('notebook', 1, 0)\n[rank 1] ('notebook', 1, 1)"
    )
    assert kernel.run("%%local\n'there' in globals()").text == "False"
    assert (
        "line 2" in kernel.fail("1\n1 / rank").traceback
        and kernel.fail("%%local\n1 / 0").error["ename"] == "ZeroDivisionError"
    )
    assert kernel.run("%%distributed --ranks 1\nthere").text == "[rank 1] 1"
    kernel.run("%distributed auto off")
    assert kernel.run("'there' in globals()").text == "False"


@pytest.mark.parametrize("kind", ["complete", "inspect"])
def test_a_slow_property_holds_up_no_interrupt_and_no_other_completion(kernel, gate, kind):
    kernel.run(
        f"%%distributed\nimport time\nclass Slow:\n  size = property(lambda self: open('{gate}').read())\nslow = Slow()"
    )
    kernel.request(kind, "%%distributed\nslow.size.real")
    assert "size" in str(kernel.request("complete", "%%distributed\nslow.si")["matches"])
    cell = kernel.start("%%distributed\nprint('asleep'); time.sleep(600)")
    kernel.wait(lambda: cell.has_sent("asleep"))
    kernel.manager.interrupt_kernel()
    assert "All variables are intact" in kernel.finish(cell).traceback


def test_the_time_that_an_answer_takes_does_not_hold_up_the_next_prompt(kernel):
    cell = kernel.start("%%distributed --ranks 0\ninput('first'); input('second')", stdin=True)
    kernel.client.get_stdin_msg(timeout=60)
    time.sleep(3)  # the user thinks
    kernel.client.input("")
    # If thinking counted as painting, the next prompt would come only after 15 s.
    assert kernel.client.get_stdin_msg(timeout=12)["content"]["prompt"] == "[rank 0] second"
    kernel.client.input("")
    assert kernel.finish(cell).error is None


def debugged(kernel, source, *commands):
    """What the debugger printed, without colours."""
    cell = kernel.start(source, stdin=True)
    for command in commands:
        kernel.answer(command)
    assert kernel.finish(cell).error is None
    return re.sub(r"\x1b\[[0-9;]*m", "", cell.text)


def assert_opens_in(kernel, cell, function):
    said = debugged(kernel, "%distributed debug", "p mine * 2", "where", "quit")
    opening, _, rest = said.partition("] 84")
    assert rest and f"> Cell In[{cell.reply['execution_count']}](4){function}()" in opening
    assert "nbdist" not in said


def test_the_debugger_opens_at_the_users_line_after_a_deadlock_and_a_stop(kernel):
    stuck = kernel.fail("%%distributed\ndef lonely():\n    mine = 42\n    dist.barrier()\nif rank: lonely()")
    assert stuck.error["ename"] == "Deadlock"
    assert_opens_in(kernel, stuck, "lonely")

    source = "def sleepy():\n    mine = 42\n    print('asleep'); time.sleep(600)\nimport time\nif rank: sleepy()"
    stopped = kernel.start(f"%%distributed\n{source}")
    kernel.wait(lambda: stopped.has_sent("asleep") and stopped.has_sent("rank 0 done"))
    kernel.manager.interrupt_kernel()
    assert_opens_in(kernel, kernel.finish(stopped), "sleepy")

    kernel.fail("%distributed compare no_such_name")
    assert_opens_in(kernel, stopped, "sleepy")


def test_stepping_never_enters_nbdist_or_the_next_cell(kernel):
    kernel.run("import nbdist")
    defined = kernel.run("def helper():\n    return 1").reply["execution_count"]
    source = "%%distributed --ranks 0\nbreakpoint()\nnbdist.report(a=1)\nx = helper()"
    cell = kernel.start(source, stdin=True)
    while not cell.done:
        with suppress(Empty):
            kernel.client.get_stdin_msg(timeout=0.1)
            kernel.client.input("step")
        kernel.drain()
    said = re.sub(r"\x1b\[[0-9;]*m", "", kernel.finish(cell).text)
    assert f"Cell In[{defined}](2)helper()" in said and "nbdist/" not in said and "<nbdist" not in said
    assert kernel.ranks("x", "--ranks 0") == [1]
