"""Faults and deadlocks on ranks that have threads of their own."""

import pytest
from support import in_thread, on, sums_rightly, until

import nbdist

SETUP = """
import os, queue, threading, time
from concurrent.futures import ThreadPoolExecutor
t, kept = torch.zeros(1), rank
def start(target, *args):
    (thread := threading.Thread(target=target, args=args, daemon=True)).start()
    return thread
def receive(): dist.recv(t, 1 - rank)
"""
WAYS_TO_WAIT = [
    "start(receive).join()",
    "ThreadPoolExecutor().submit(dist.all_reduce, t).result()",
    "box = queue.Queue(); start(lambda: box.put(dist.recv(t))); box.get()",
]


@pytest.fixture
def pair(world):
    on(world, SETUP)
    return world


def ends_with(pair, kind, source):
    with pytest.raises(nbdist.RankError) as caught:
        on(pair, source, timeout=60)
    assert caught.type is kind and sums_rightly(pair) and on(pair, "kept", ranks=0) == [0], caught.value
    return caught.value


@pytest.mark.parametrize(
    "wait", [*WAYS_TO_WAIT, "got = []; start(lambda: got.append(receive()))\nwhile not got: time.sleep(0.05)"]
)
@pytest.mark.parametrize(("fault", "kind"), [("typo", nbdist.RankError), ("os.abort()", nbdist.RankCrashed)])
def test_a_rank_that_waits_on_its_thread_is_freed_by_a_fault(pair, wait, fault, kind):
    assert ends_with(pair, kind, f"rank and {fault}\n{wait}").rank == 1


@pytest.mark.parametrize("wait", WAYS_TO_WAIT)
def test_waiting_on_a_thread_that_nobody_answers_is_a_deadlock(pair, wait):
    assert "rank 0 waits in" in str(ends_with(pair, nbdist.Deadlock, f"if rank == 0: {wait}"))


def test_two_ranks_that_wait_on_their_threads_for_each_other(pair):
    assert "none can go on" in str(ends_with(pair, nbdist.Deadlock, "start(receive).join()"))


@pytest.mark.parametrize(
    "source",
    [
        "dist.recv(t, 0) if rank else start(late)",
        "(dist.recv(t, 0), dist.send(t, 0)) if rank else (start(late), dist.recv(t, 1))",
        "start(receive).join() if rank else start(late)",
    ],
)
def test_a_thread_that_may_still_act_is_waited_for(pair, gate, capsys, source):
    on(pair, f"def late(): open('{gate}').read(); dist.send(t + 7, 1)")
    running, said = in_thread(on, pair, f"{source}\nt.item()"), []
    until(lambda: said.append(capsys.readouterr().err) or "Only a thread on rank 0" in "".join(said) or running.done())
    assert "in recv for rank 0" in "".join(said) and not running.done()
    gate.write_text("")
    assert running.result()[1] == 7 and sums_rightly(pair)


def test_a_timer_is_waited_for(pair):
    assert on(pair, "receive() if rank else threading.Timer(2, dist.send, (t + 7, 1)).start(); t.item()") == [0, 7]


def test_a_thread_may_match_an_operation_in_a_later_cell(pair, gate, capsys):
    on(pair, f"work = dist.irecv(t, 0) if rank else start(lambda: open('{gate}').read() or dist.send(t + 7, 1))")
    assert "Rank 1 called recv(src=0), which is still unmatched" in capsys.readouterr().err
    gate.write_text("")
    assert on(pair, "work.wait() if rank else work.join(); t.item()") == [0, 7] and sums_rightly(pair)


def test_a_standing_thread_of_the_users_hides_no_fault(pair):
    on(pair, "start(lambda: threading.Event().wait());None")
    assert ends_with(pair, nbdist.RankError, "rank and typo; dist.barrier()").rank == 1
    ends_with(pair, nbdist.Deadlock, "dist.all_reduce(t.int() if rank else t)")
    with pytest.raises(nbdist.RankTimeout, match="All variables are intact"):
        on(pair, "rank or dist.barrier()", timeout=1)


def test_the_standing_threads_of_libraries_hide_no_deadlock(pair):
    source = """
        import tqdm
        bar, pool = tqdm.tqdm(total=1), ThreadPoolExecutor()
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
        pool.submit(list, loader).result(), threading.active_count()
    """
    assert on(pair, source)[0][1] >= 6
    ends_with(pair, nbdist.Deadlock, "rank or dist.barrier()")
