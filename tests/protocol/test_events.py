import msgspec
import pytest

from lidloop.protocol.enums import EventKind
from lidloop.protocol.events import convert_event_data

KINDS_WITHOUT_DATA = [
    "preflight",
    "plan",
    "gate",
    "branch",
    "warning",
    "applied",
    "review",
    "removed",
    "peer",
]

# The data of each event kind, as store format 1 holds it.
STORED_EVENT_DATA = [
    *((kind, {}) for kind in KINDS_WITHOUT_DATA),
    ("state", {"state": "running", "reason": None}),
    ("state", {"state": "paused", "reason": "budget"}),
    ("session", {"state": "ended"}),
    ("activity", {"state": "waiting"}),
    ("say", {"step": 3}),
    ("call", {"step": 3, "tool": "Bash", "input": {"command": "ls"}}),
    ("result", {"step": 3, "tool": "Bash", "error": True}),
    (
        "spend",
        {
            "purpose": "step",
            "model": "model-id",
            "tokens": 30,
            "cost": 0.5,
            "context": 20,
            "estimate": False,
            "spent": {"seconds": 0, "tokens": 60, "cost": 1.0},
        },
    ),
    ("mail", {"id": 1, "from": "ci", "to": "12345678/solo"}),
    ("note", {"id": 1, "kind": "fact"}),
    ("note", {"kind": "decision"}),
    ("task", {"task": "t1", "state": "handed_over"}),
    ("correction", {"id": 1, "withdrawn": False}),
    ("amendment", {"id": 1}),
    ("refusal", {"request": "r1"}),
    ("checkpoint", {"id": "c123456", "state": "open"}),
    ("evidence", {"id": 1, "kind": "baseline", "passed": False}),
    ("stall", {"sign": "deadlock"}),
    ("escalation", {"model": "model-id", "effort": "high"}),
    ("compaction", {"before": 900, "after": 100, "first_step": 1, "last_step": 8}),
    ("sleep", {"seconds": 61.5}),
    ("notice", {"id": 9, "goal": "12345678", "kind": "done", "title": "T", "body": "B", "checkpoint": None}),
]


@pytest.mark.parametrize(("kind", "data"), STORED_EVENT_DATA, ids=[kind for kind, _ in STORED_EVENT_DATA])
def test_stored_event_data_is_decoded_and_encoded_unchanged(kind, data):
    payload = convert_event_data(EventKind(kind), data)
    assert payload.event_kind == kind
    assert msgspec.to_builtins(payload) == data


def test_every_event_kind_has_a_stored_example():
    assert {kind for kind, _ in STORED_EVENT_DATA} == set(EventKind)
