import os
import signal

import psutil
import pytest
from support import Kernel, in_thread, is_gone, on, sums_rightly, until

HOLD_THE_GIL = "sum(range(10**15))"
SUM = "total = torch.tensor(rank + 1); dist.all_reduce(total); total.item()"


def interrupt(kernel, cell, *signs):
    kernel.wait(lambda: all(map(cell.has_sent, signs)))
    kernel.manager.interrupt_kernel()


@pytest.mark.parametrize(
    "busy", ["time.sleep(600)", "os.system('sleep 600')", "await asyncio.sleep(600)", "!sleep 600"]
)
def test_an_interrupt_stops_python_and_a_collective(kernel, busy):
    kernel.run("%%distributed\nimport asyncio, os, time; kept = rank")
    cell = kernel.start(f"%%distributed\nif rank:\n  {busy}\nelse:\n  dist.barrier()")
    interrupt(kernel, cell, "rank 0 waiting in barrier for rank 1")
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert "rank 0, line 5:  dist.barrier()" in cell.traceback and "All variables are intact" in cell.traceback
    assert "nbdist/" not in cell.traceback and ("rank 1, line 3" in cell.traceback or "await" in busy)
    assert kernel.ranks(f"{SUM}, kept") == [(3, 0), (3, 1)]


def test_a_second_interrupt_kills_a_rank_that_is_stuck_in_c(kernel):
    kernel.run("%%distributed\nkept = rank")
    cell = kernel.start(f"%%distributed\nif rank:\n  print('going in'); {HOLD_THE_GIL}")
    interrupt(kernel, cell, "going in")
    interrupt(kernel, cell, "Interrupt again to kill it")
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert all(part in cell.traceback for part in ("rank 1, line 3", "second interrupt", "Rank 1 was replaced"))
    assert kernel.ranks(SUM) == [3, 3] and kernel.ranks("kept", "--ranks 0") == [0]


def test_stacks_are_merged_even_for_a_rank_that_holds_the_gil(make_world, gate):

    world = make_world(4)
    in_thread(on, world, f"if rank == 3:\n  {HOLD_THE_GIL}\ndef wait(): open('{gate}')\nwait()", ranks=[0, 1, 3])
    until(lambda: "ranks 0-1:" in (found := world._session.stacks()) and "in wait" in found and "10**15" in found)
    assert "rank 2: idle" in world._session.stacks()
    assert [one.state for one in world.status()] == ["busy", "busy", "idle", "busy"]


def test_an_interrupt_during_start_up_leaves_a_usable_world(new_kernel):
    new_kernel.run("%load_ext nbdist")
    cell = new_kernel.start("print('starting', flush=True)\nget_ipython().run_cell_magic('distributed', '', '1')")
    interrupt(new_kernel, cell, "starting")
    assert new_kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert new_kernel.ranks(SUM) == [3, 3]


def test_an_interrupt_during_a_transfer_changes_nothing(main, world, tmp_path):
    main(f"def arrive():\n  open('{tmp_path}/arriving', 'w'); __import__('time').sleep(600)")
    main("class Slow:\n  def __reduce__(self): return arrive, ()\nslow, fine = Slow(), [1]")
    running = in_thread(on, world, "ran = fine, slow")
    until((tmp_path / "arriving").exists)
    world.interrupt()
    with pytest.raises(KeyboardInterrupt):
        running.result()
    assert on(world, "'ran' in globals(), fine") == [(False, [1])] * 2 and sums_rightly(world)


def test_an_interrupt_that_lands_in_a_finalizer_still_stops_the_cell(world, tmp_path):
    cell = f"""
        import time
        class Slow:
            def __del__(self):
                open(f"{tmp_path}/finalizing{{rank}}", "w").close(), time.sleep(600)
        Slow()
        time.sleep(600)
    """
    running = in_thread(on, world, cell)
    until(lambda: len(list(tmp_path.glob("finalizing*"))) == 2)
    world.interrupt()
    with pytest.raises(KeyboardInterrupt, match="All variables are intact"):
        running.result()


def test_an_interrupt_during_a_repair_lets_it_finish(world, tmp_path, gate):
    slow_repair = f"""
        kept, original = rank, dist.new_group
        side = dist.new_group()
        def new_group(*args):
            if rank == 0:
                open("{tmp_path}/repairing", "w"), open("{gate}").read()
            return original(*args)
        dist.new_group = new_group
    """
    on(world, slow_repair)
    running = in_thread(on, world, "assert rank; dist.barrier()")
    until((tmp_path / "repairing").exists)
    world.interrupt()
    gate.write_text("")
    assert "All variables are intact" in str(running.exception())
    assert on(world, "dist.barrier(side); kept") == [0, 1]


@pytest.mark.parametrize("end", ["stop", "restart", "kill"])
def test_nothing_is_left_behind(tmp_path, end):
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext nbdist\nimport nbdist")
        body = "import os, subprocess\n[os.getpid(), *(subprocess.Popen(['sleep', '600'], start_new_session=s).pid for s in (0, 1))]"
        pids = [pid for own in kernel.ranks(body) for pid in own]
        pids += kernel.ranks("int(subprocess.check_output('setsid sleep 600 >/dev/null & echo $!', shell=True))")
        folders = kernel.value("nbdist.current()._session._thread.runner.pool.launcher._folders.paths")
        if end == "stop":
            kernel.run("%distributed stop")
        else:
            pids.append(psutil.Process(pids[0]).ppid())
            cell = kernel.start(f"%%distributed\nprint('going in', rank); {HOLD_THE_GIL}")
            kernel.wait(lambda: cell.has_sent("going in 0") and cell.has_sent("going in 1"))
            kernel.manager.restart_kernel() if end == "restart" else os.kill(
                kernel.manager.provisioner.pid, signal.SIGKILL
            )
        until(lambda: all(map(is_gone, pids)) and not any(map(os.path.exists, folders)))
        assert not list(kernel.temp.glob("nbdist*"))


def test_a_world_listens_only_on_loopback(world):
    ranks = [psutil.Process(pid) for pid in on(world, "import os; dist.new_group(); os.getpid()")]
    links = [link for process in (*ranks, ranks[0].parent()) for link in process.net_connections("inet")]
    assert {link.laddr.ip for link in links} == {"127.0.0.1"}
    address = world._session._thread.runner.pool.launcher._address
    assert address.startswith("ipc://") and os.stat(os.path.dirname(address[6:])).st_mode & 0o777 == 0o700
