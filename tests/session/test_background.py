import pytest
from support import on

import nbdist


def test_the_notebook_goes_on_and_the_view_updates_in_place(kernel, gate):
    kernel.run("cfg = [1]")
    cell = kernel.run(
        f"%%distributed --background -o got --pull n\nrank or open('{gate}').read()\nn = cfg[0] + rank; print('done', n); n"
    )
    kernel.run("cfg[0] = 50")
    assert "busy" in kernel.run("%distributed status").text and "open(" in kernel.run("%distributed stacks").text
    queued = kernel.run("%%distributed --background\nn * 100")
    gate.write_text("")
    assert kernel.run("%distributed wait").text == ""
    assert (
        "[rank 1] done 2" in cell.text
        and "[rank 1] 200" in queued.text
        and kernel.value("(list(got), n)") == ([1, 2], 1)
    )


@pytest.mark.parametrize("then", ["%distributed wait", "%%distributed\nran = True"])
def test_a_failure_shows_in_its_cell_and_is_raised_once(kernel, gate, then):
    cell = kernel.run(f"%%distributed --background\nif rank: open('{gate}').read(); 1 / 0")
    queued = kernel.run("%%distributed --background\nran = True")
    gate.write_text("")
    assert "rank 1 raised ZeroDivisionError" in kernel.fail(then).traceback
    assert "rank 1 raised ZeroDivisionError" in cell.text and "did not run" in queued.text
    assert kernel.ranks("'ran' in globals()") == [False, False]


def test_interrupt(kernel):
    cell = kernel.run("%%distributed --background\nimport time; kept = rank; time.sleep(600)")
    while "sleep" not in kernel.run("%distributed stacks").text:
        pass
    kernel.run("%distributed interrupt")
    assert kernel.ranks("kept") == [0, 1] and "KeyboardInterrupt" in cell.text


def test_submit_queues_with_the_arguments_of_the_moment(world, gate):
    first, config = world.submit(gate.read_text, ranks=0), {}
    futures = [world.submit(dict, (config.update(lr=lr) or config,)) for lr in (1, 2)]
    failing, cancelled = world.submit(divmod, (1, 0)), world.submit(exec, ("import __main__; __main__.ran = 1",))
    assert cancelled.cancel() and not first.done()
    gate.write_text("open")
    assert first.result()[0] == "open" and [future.result()[1] for future in futures] == [{"lr": 1}, {"lr": 2}]
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError"):
        failing.result()
    assert on(world, "'ran' in globals()") == [False, False]


@pytest.mark.parametrize("then", ["%distributed wait", "%%distributed -n 1\n1", "%%distributed -n 2\n1"])
def test_a_failure_is_raised_at_once_and_another_world_runs_on(kernel, gate, then):
    kernel.run(f"%%distributed -n 1 --background\nopened = open('{gate}').read()")
    kernel.run("%%distributed --background\nqueued = opened * 2")
    kernel.run("%%distributed -n 2 --background\n1 / 0")
    assert "ZeroDivisionError" in kernel.fail(then).traceback
    gate.write_text("x")
    assert kernel.ranks("queued", "-n 1") == ["xx"]
