from support import run_script

SCRIPT = """
    import logging, nbdist
    logging.basicConfig(level=logging.DEBUG, filename="own.log")
    secret = "hunter" + "2"
    with nbdist.World(2, device="cpu") as world:
        world.execute("size = len(secret)")
        try:
            world.execute("rank or dist.barrier()")
        except nbdist.Deadlock:
            world.execute("size")
"""


def test_both_sides_keep_a_log_only_when_asked(tmp_path):
    quiet = run_script(tmp_path, SCRIPT)
    assert "nbdist._" not in quiet.stdout + quiet.stderr + (tmp_path / "own.log").read_text()

    done = run_script(tmp_path, SCRIPT, NBDIST_LOG="debug")
    for subject in ("_pool", "_variables", "_faults", "_snapshots"):
        assert f"notebook nbdist.{subject}" in done.stderr
    assert "rank 1 nbdist._rank" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr
