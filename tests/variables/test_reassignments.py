"""`step = 0` counts between two calls of the API, though `step` is 0 already."""

from support import run_script

SCRIPT = """
import nbdist
def advance(): return world.execute("step += 1; step")[0]
with nbdist.World(1) as world:
    step = 0
    found = [advance(), advance()]
    step = 0
    found += [advance()]
    if not found:
        step = 0
    found += [advance()]
    for _ in range(2):
        step = 0
        found += world.execute("step += 1; step")
    for _ in range(2):
        step = 0
        found += [advance() for _ in range(2)]
        found += [advance()]
print(found)
"""


def test_a_script_assigns_what_a_name_has_already(tmp_path):
    assert run_script(tmp_path, SCRIPT).stdout.strip() == "[1, 2, 1, 2, 1, 1, 1, 2, 3, 1, 2, 3]"
