"""Values of many small objects travel in blocks, and the rules hold for each object in them."""

import pytest
from support import on

import nbdist

RECORDS = "rows = [{'id': i, 'tags': [i]} for i in range(20_000)]"
INSTANCES = "class Row:\n    def __init__(self, i): self.id, self.tags = i, [i]\nrows = list(map(Row, range(20_000)))"


@pytest.mark.parametrize(("made", "tags"), [(RECORDS, "rows[12_345]['tags']"), (INSTANCES, "rows[12_345].tags")])
def test_one_object_among_many_keeps_its_identity_and_follows_an_edit(main, world, made, tags):
    main(made)
    on(world, f"held = {tags}")
    main(f"alias = {tags}; alias.append('new')")
    assert on(world, "held, held is alias") == [([12_345, "new"], True)] * 2
    on(world, "held.append(rank)")
    main("alias.append('clash')")
    with pytest.raises(nbdist.TransferError, match="changed in place in the notebook"):
        on(world, "len(rows)")
    assert on(world, tags) == [[12_345, "new", 0], [12_345, "new", 1]]


def test_deleting_it_frees_what_it_held(main, world):
    main(f"import weakref\n{INSTANCES}\nkept = rows[7]")
    on(world, "len(rows)")
    main("watched = weakref.ref(rows[8]); del rows")
    assert on(world, "kept.tags") == [[7]] * 2
    assert main["watched"]() is None


def test_a_ranks_edit_counts_when_the_cell_skipped_the_notebooks_check(kernel):
    kernel.run("rows = [[0], [1]]")
    for body in ("len(rows)", "len(rows)", "rows[0].append(5)"):
        kernel.run(f"%%distributed --snapshots off\n{body}")
    kernel.fail("%%distributed\nimport os; rank == 1 and os._exit(1)")
    assert "lost" in kernel.fail("%%distributed\nrows").traceback


def test_a_numpy_slice_shares_memory_with_a_base_that_comes_later(main, world):
    main("import numpy as np; base = np.zeros(8); part = base[2:4]")
    on(world, "part")
    assert on(world, "base += 1; part.tolist()") == [[1, 1]] * 2


@pytest.mark.parametrize("edit", ["box.append(box.pop() + [2])", "base += 1"])
def test_an_update_of_one_object_is_no_edit_of_another(main, world, edit):
    main("import numpy as np; base = np.zeros(4); box = [base[1:], [1]]")
    for _ in range(3):
        on(world, "base, box")
        main(edit)
        on(world, "base")
        main(edit)
    assert on(world, "box[0].tolist(), box[1]") == [(main["box"][0].tolist(), main["box"][1])] * 2


def test_an_object_that_the_ranks_changed_and_dropped_does_not_come_back_old_in_silence(main, world):
    main("first = second = torch.zeros(2)")
    on(world, "first += 1; del first")
    with pytest.raises(nbdist.TransferError, match=r"(?s)`second` and then let go.*run the cell again"):
        on(world, "second")
    assert on(world, "second.tolist()") == [[0, 0]] * 2


def test_an_empty_tuple_among_many_objects_changes_nothing_else(main, world):
    main("def early(): return 1\nrows = [{'id': i, 'tags': ()} for i in range(2000)]")
    on(world, "early()")
    on(world, "len(rows)")
    assert on(world, "early(), rows[5]") == [(1, {"id": 5, "tags": ()})] * 2
