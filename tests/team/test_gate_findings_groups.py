"""The grouping of changed tests into the verifier's items."""

from lidloop.goal.check_inputs.changes import FileChange, InputChange
from lidloop.goal.check_inputs.conventions import InputKind
from lidloop.team.gate_findings import _list_test_changes


def test_last_item_has_the_changes_past_the_limit():
    changes = [InputChange(FileChange(f"t{index}", "old", "new"), InputKind.TEST) for index in range(12)]
    items = _list_test_changes([InputChange(FileChange("new", None, ""), InputKind.TEST), *changes])
    assert list(items.values()) == [*(f"t{index}" for index in range(9)), "t9, t10, t11, new (added)"]
