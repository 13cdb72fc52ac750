"""Tables for the decisions in `changes.py` and the ledger's transitions. They start no process, and need no torch."""

from collections import Counter
from dataclasses import replace

import pytest

from nbdist._protocol import messages as m
from nbdist._variables import changes, notebook_objects
from nbdist._variables.fingerprint import Fingerprint, ObjectNode
from nbdist._variables.ledger import Ledger, Origin, Slot, Twin

COPY, EDITED, OWN, LOST = Origin.COPY, Origin.EDITED, Origin.OWN, Origin.LOST


def node(frame=0, state=0, in_frame=(), in_state=(), extent=None):
    return ObjectNode(Fingerprint(frame, state), in_frame, in_state, extent=extent)


def twin(sent=None, synced=1, **flags):
    return Twin(sent or node(), synced, **flags)


# Which objects are out of date, and how they are updated

OUTDATED = {
    "unchanged": ({1: node()}, {1: twin()}, set()),
    "new state": ({1: node(state=1)}, {1: twin()}, {1}),
    "new frame": ({1: node(frame=1)}, {1: twin()}, {1}),
    "never sent": ({1: node(state=1)}, {}, set()),
    "changed only by the rank": ({1: node()}, {1: twin(edited=True)}, set()),
    "a changed child leaves its holder alone": (
        {1: node(in_state=(2,)), 2: node(state=1)},
        {1: twin(), 2: twin()},
        {2},
    ),
    "child replaced after the holder was sent": ({1: node(in_state=(2,))}, {1: twin(), 2: twin(replaced=2)}, {1}),
    "child of the frame replaced": ({1: node(in_frame=(2,))}, {1: twin(), 2: twin(replaced=2)}, {1}),
    "child replaced as the holder was sent": (
        {1: node(in_state=(2,))},
        {1: twin(synced=2), 2: twin(replaced=2)},
        set(),
    ),
    "something else replaced": ({1: node()}, {1: twin(), 2: twin(replaced=2)}, set()),
}


@pytest.mark.parametrize(("nodes", "twins", "expected"), OUTDATED.values(), ids=OUTDATED)
def test_outdated(nodes, twins, expected):
    assert changes.outdated(set(nodes), nodes, twins) == expected


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (node(extent=(0, 8)), False),
        (node(state=1, extent=(0, 8)), False),
        (node(extent=(8, 16)), False),
        (node(state=1, extent=(8, 16)), True),
    ],
)
def test_an_array_has_moved_if_it_has_new_values_in_other_memory(now, expected):
    assert changes.has_moved(node(extent=(0, 8)), now) is expected


AS_SENT = {
    "no twin": ({}, set()),
    "children of children": ({1: node(in_state=(2,)), 2: node(in_state=(3,)), 3: node(), 4: node()}, {1, 2, 3}),
    "a child without a twin": ({1: node(in_state=(2,))}, {1}),
    "frames are not followed": ({1: node(in_frame=(2,)), 2: node()}, {1}),
    "a cycle": ({1: node(in_state=(2,)), 2: node(in_state=(1,))}, {1, 2}),
}


@pytest.mark.parametrize(("sent", "expected"), AS_SENT.values(), ids=AS_SENT)
def test_as_sent(sent, expected):
    assert changes.as_sent([1], {token: twin(then) for token, then in sent.items()}) == expected


def update(nodes, twins=None, reframed=(), patched=(), replaced=(), moved=()):
    """Object 1 is due. Every node has a plain twin, unless `twins` gives another, or None."""
    all_twins = {token: twin() for token in nodes} | (twins or {})
    all_twins = {token: found for token, found in all_twins.items() if found is not None}
    return frozenset(reframed), nodes, all_twins, (set(patched), set(replaced), set(moved))


UPDATES = {
    "new state": update({1: node(state=1), 2: node(in_frame=(1,))}, patched=[1]),
    "new frame": update({1: node(frame=1)}, replaced=[1]),
    "reframed by the rank": update({1: node(state=1)}, reframed=[1], replaced=[1]),
    "dropped by the rank": update({1: node(state=1)}, {1: twin(held=False)}, replaced=[1]),
    "frame holds a replaced object": update({1: node(in_frame=(2,))}, {2: twin(replaced=2)}, replaced=[1]),
    "state holds a replaced object": update({1: node(in_state=(2,))}, {2: twin(replaced=2)}, patched=[1]),
    "a holder's state is patched, and there it ends": update(
        {1: node(frame=1), 2: node(in_state=(1,)), 3: node(in_state=(2,))}, patched=[2], replaced=[1]
    ),
    "a holder's frame passes it on": update(
        {1: node(frame=1), 2: node(in_frame=(1,)), 3: node(in_state=(2,))}, patched=[3], replaced=[1, 2]
    ),
    "a dropped holder passes it on": update(
        {1: node(frame=1), 2: node(in_state=(1,)), 3: node(in_state=(2,))},
        {2: twin(held=False)},
        patched=[3],
        replaced=[1, 2],
    ),
    "a new holder needs nothing": update({1: node(frame=1), 2: node(in_state=(1,))}, {2: None}, replaced=[1]),
    "replacing wins over patching": update(
        {1: node(frame=1), 2: node(in_frame=(1,)), 3: node(in_frame=(2,), in_state=(1,))}, replaced=[1, 2, 3]
    ),
    "a cycle": update({1: node(frame=1, in_state=(2,)), 2: node(in_frame=(1,))}, replaced=[1, 2]),
    "a moved tensor": update({1: node(state=1, extent=(8, 16))}, patched=[1], moved=[1]),
    "a replaced array has not moved": update({1: node(frame=1, extent=(8, 16))}, replaced=[1]),
}


@pytest.mark.parametrize(("reframed", "nodes", "twins", "expected"), UPDATES.values(), ids=UPDATES)
def test_updates(reframed, nodes, twins, expected):
    assert changes.updates({1}, reframed, nodes, twins) == expected


# The ledger


class Story:
    """A ledger for one rank, and a notebook that has one list, `x`. Each method is one event."""

    def __init__(self):
        self.ledger = Ledger(1)
        self.namespace = notebook_objects.Namespace({"x": []}, Counter())
        self.token = notebook_objects.token_of(self.namespace.values["x"])
        self.ledger.observe(self.namespace)

    def tell(self, events):
        for event in events.split():
            getattr(self, event)()
        return self

    @property
    def holdings(self):
        return self.ledger.ranks[0]

    @property
    def slot(self):
        return self.holdings.slots.get("x")

    @property
    def origin(self):
        return self.slot and self.slot.origin

    # In the notebook

    def assign(self):
        self.namespace.values["x"] = []
        self.ledger.observe(self.namespace)

    def delete(self):
        del self.namespace.values["x"]
        self.ledger.observe(self.namespace)

    def pull(self):
        self._pull_from(self.ledger.source)

    def pull_elsewhere(self):
        self._pull_from(object())

    def _pull_from(self, source):
        self.namespace.values["x"] = []
        notebook_objects.note_pulled("x", self.namespace.values["x"], source)
        self.ledger.observe(self.namespace)

    # Before a cell

    def send(self):
        nodes = {self.token: node()}
        self.ledger.note_objects_sent(0, nodes, arrivals={self.token}, patched=set(), replaced=set(), held=set())
        self.ledger.note_name_sent(0, "x", self.namespace)
        self.see()

    def agree(self):
        self.ledger.note_compared(0, [self.token], changed=set())

    def disagree(self):
        self.ledger.note_compared(0, [self.token], changed={self.token})

    def withhold(self):
        self.ledger.withhold_changes(0, [self.token], {self.token: node(state=1)})

    def forget_edits(self):
        self.ledger.forget_edits(0, [self.token])

    def leave(self):
        self.ledger.leave_to_rank(0, "x", None, self.namespace)

    # On the rank

    def see(self):
        self.ledger.note_contents(0, "x", {self.token}, whole=True)

    def edit(self):
        self.ledger.note_edits(0, m.Edits(frozenset([self.token]), complete=True))

    def drop(self):
        self.ledger.note_dropped(0, [self.token])

    def bind(self):
        self.write(bound={"x": None})

    def bind_atom(self):
        self.write(bound={"x": None}, atoms=["x"])

    def bind_same(self):
        self.write(assigned=["x"])

    def unbind(self):
        self.write(deleted=("x",))

    def write(self, bound=None, atoms=(), deleted=(), assigned=()):
        writes = m.Writes(bound or {}, frozenset(atoms), deleted, m.Edits(frozenset(), complete=True))
        return self.ledger.record(0, writes, frozenset(assigned), self.namespace)

    def set_up(self):
        self.ledger.mark_as_set_up(0, {"x"})

    # Faults and stored state

    def die(self):
        self.ledger.lose(0)

    def distrust(self):
        self.ledger.distrust(0)

    def mark_lost(self):
        self.ledger.mark_lost(0, "x", self.namespace)

    def resize(self):
        self.ledger.mark_lost(0, "x", self.namespace, resized=True)

    def withdraw(self):
        self.ledger.withdraw(0, "x", lost=False)

    def withdraw_lost(self):
        self.ledger.withdraw(0, "x", lost=True)

    def load(self):
        self.ledger.note_loaded(0, "x", self.namespace, inert=False)

    def remove(self):
        self.ledger.remove_slot(0, "x")


@pytest.fixture
def story(monkeypatch):
    monkeypatch.setattr(notebook_objects, "_pulled", {})
    return Story()


@pytest.mark.parametrize(
    ("events", "origin"),
    [
        ("send", COPY),
        ("send edit", EDITED),
        ("send disagree see", EDITED),
        ("send edit agree see", COPY),
        ("send edit send", COPY),
        ("send bind", OWN),
        ("send bind_same", OWN),
        ("send unbind", OWN),
        ("send bind edit", OWN),
        ("bind send", COPY),
        ("send pull", OWN),
        ("send edit pull", OWN),
        ("send pull_elsewhere", COPY),
        ("send leave", OWN),
        ("load", OWN),
        ("send die", None),
        ("send edit die", LOST),
        ("bind die", LOST),
        ("bind die die", LOST),
        ("bind die pull", LOST),
        ("bind die bind", OWN),
        ("bind die send", COPY),
        ("bind set_up die", None),
        ("bind assign die", None),
        ("send unbind die", OWN),
        ("send distrust", None),
        ("send edit distrust", EDITED),
        ("bind distrust", OWN),
        ("mark_lost", LOST),
        ("bind withdraw", None),
        ("bind withdraw_lost", LOST),
        ("bind remove", None),
    ],
)
def test_a_slots_transitions(story, events, origin):
    assert story.tell(events).origin is origin


@pytest.mark.parametrize(
    ("on_rank", "outdated_by"),
    [
        ("send", {"assign", "delete", "pull_elsewhere"}),
        ("send edit", {"assign", "delete"}),
        ("bind", {"assign"}),
        ("bind die", {"assign"}),
    ],
)
@pytest.mark.parametrize("in_notebook", ["", "assign", "delete", "pull", "pull_elsewhere"])
def test_what_outdates_a_slot(story, on_rank, outdated_by, in_notebook):
    story.tell(on_rank).tell(in_notebook)
    assert story.ledger.is_outdated("x", story.slot) is (in_notebook in outdated_by)


@pytest.mark.parametrize(
    ("events", "flags"),
    [
        ("send", {"held"}),
        ("send edit", {"held", "edited"}),
        ("send edit drop", {"edited"}),
        ("send edit forget_edits", {"held"}),
        ("send disagree withhold", {"held", "edited", "diverged"}),
        ("send edit withhold drop send", {"held"}),
    ],
)
def test_a_twins_flags(story, events, flags):
    found = story.tell(events).holdings.twins[story.token]
    assert {flag for flag in ("held", "edited", "diverged") if getattr(found, flag)} == flags


@pytest.mark.parametrize(
    ("events", "spared", "is_hidden", "is_contested"),
    [
        ("send", False, False, False),
        ("send assign", False, True, False),
        ("send assign", True, True, False),
        ("send edit assign", False, True, False),
        ("send edit assign", True, False, False),
        ("bind assign", False, False, True),
        ("bind_atom assign", False, True, False),
        ("send assign pull", False, True, False),
        ("send distrust", False, True, False),
        ("send distrust send", False, False, False),
        ("mark_lost", False, True, False),
        ("bind withdraw", False, True, False),
    ],
)
def test_which_names_are_taken_from_a_rank(story, events, spared, is_hidden, is_contested):
    ledger = story.tell(events).ledger
    spared_names = {"x"} if spared else set()
    assert ("x" in ledger.take_hidden(0, spared_names)) is is_hidden
    assert ("x" in ledger.contested(0)) is is_contested
    assert ledger.take_hidden(0, spared_names) == ()


@pytest.mark.parametrize(
    ("events", "is_stale"),
    [
        ("send", False),
        ("send edit", True),
        ("send edit agree see", False),
        ("bind", True),
        ("bind pull", False),
        ("bind assign", False),
        ("bind set_up", False),
        ("send unbind", False),
        ("load", True),
    ],
)
def test_when_the_notebooks_value_is_stale(story, events, is_stale):
    ledger = story.tell(events).ledger
    assert bool(ledger.take_stale(["x"], {})) is is_stale
    assert not ledger.take_stale(["x"], {})


@pytest.mark.parametrize(
    ("events", "hint"),
    [
        ("", "The notebook has `x`, but the cell does not read it by name. Send it with --push x."),
        ("delete", None),
        ("send unbind", "The notebook's `x` is older than the rank's `del`, and is sent only with --push x."),
        ("send pull", "The notebook's `x` is a snapshot from the ranks, and is sent only with --push x."),
        ("bind die", "`x` was lost when rank 0 was replaced. Assign it again, or send the notebook's with --push x."),
        ("delete resize", "`x` was lost when the number of ranks changed. Assign it again."),
    ],
)
def test_the_hint_for_a_missing_name(story, events, hint):
    assert story.tell(events).ledger.explain_missing(0, "x", story.namespace) == hint


@pytest.mark.parametrize(("imported", "origin"), [("pytest", COPY), ("json", OWN)])
def test_an_import_that_both_sides_made_is_a_copy(story, imported, origin):
    story.namespace.values["x"] = pytest
    story.write(bound={"x": imported})
    assert story.origin is origin
    story.bind_same()
    assert story.origin is origin


def test_the_names_that_each_rank_is_given_are_never_recorded(story):
    assert story.write(bound={"rank": None, "x": None}) == ["x"]
    assert story.holdings.slots.keys() == {"x"}


def test_an_edited_object_stays_lost_until_it_is_sent_again(story):
    assert story.tell("send edit die die").holdings.lost == {story.token}
    assert story.tell("send").holdings.lost == set()


def test_a_copy_is_in_doubt_until_the_rank_has_checked_it(story):
    ledger = story.tell("send").ledger
    ledger.note_unchecked(0, {story.token})
    ledger.note_edits(0, m.Edits(frozenset(), complete=False))
    assert ledger.in_doubt(0) == {"x"}
    ledger.note_edits(0, m.Edits(frozenset(), complete=True))
    assert ledger.in_doubt(0) == set()


def test_a_restored_slot_is_not_the_snapshots_own(story):
    stored = replace(story.tell("send").slot)
    story.ledger.restore_slot(0, "x", stored, story.namespace)
    assert story.tell("edit").origin is EDITED
    assert stored.origin is COPY


def test_a_reclaimed_slot_outranks_the_notebooks_assignment(story):
    stored = Slot(EDITED, since=story.ledger.now, shadow=7)
    ledger = story.tell("send assign").ledger
    assert ledger.is_outdated("x", stored)
    reclaimed = ledger.reclaimed_slot(stored)
    assert reclaimed == Slot(OWN, since=ledger.now)
    assert not ledger.is_outdated("x", reclaimed)


def test_restoring_twins(story):
    released, restored, kept, new = 1, 2, 3, 4
    story.holdings.twins = {token: twin(synced=9) for token in (released, restored, kept)}
    story.holdings.lost = {restored, new}
    stored = {token: twin() for token in (restored, kept, new)}
    story.ledger.restore_twins(0, stored, held={restored}, released=[released])
    assert story.holdings.twins == {restored: twin(), kept: twin(synced=9), new: twin(held=False)}
    assert story.holdings.lost == {new}
