"""The project and the tool calls of the cost benchmark, and the script that plays them to any program."""

import itertools
from typing import NamedTuple

from tests.mock_api.request import MockRequest
from tests.mock_api.script import MockResponse, call_tool, emit_text, report_verdicts

MODULE_COUNT = 120
FUNCTIONS_PER_MODULE = 40  # about 8 KB
THINKING_TOKENS = 200  # in every response
TEST_COMMAND = "sh run_tests.sh"
RUN_TESTS = call_tool("Bash", command=TEST_COMMAND, timeout=600_000)
SEARCH = call_tool("Bash", command="grep -n 'def convert_0' src/module_1*.py")
FINISH = call_tool("Finish", status="done", summary="The limits are changed, and the tests pass.")
HANDOVER = emit_text("The limits are changed, and the tests pass.")
SUMMARY = emit_text("The modules so far have their new limits, and the tests passed. " * 80)  # 5 KB
COORDINATOR_STEPS = [
    call_tool("Grep", pattern="def convert_0", glob="module_1*.py"),
    call_tool("Plan", text="One task: change the limits.")
    + call_tool("Assign", title="Change the limits", instructions="Change the limits. Run the tests.")
    + call_tool("Wait"),
    call_tool("Verify", task="t1") + call_tool("Wait"),
    call_tool("Resolve", task="t1", verdict="accept", reason="It is verified."),
    FINISH,
]


class Workload(NamedTuple):
    title: str
    steps: list[MockResponse]
    test_seconds: int = 0


def create_project_files(latch_command: str) -> dict[str, str]:
    """Return the project. Its tests print 2 KB after `latch_command`, and pass once module 0 is edited."""
    files = {f"src/module_{index}.py": _format_module(index) for index in range(MODULE_COUNT)}
    report = 'for index in $(seq 40); do echo "tests/test_module_$index.py ................ PASSED"; done'
    return files | {"run_tests.sh": f"{latch_command}\n{report}\ngrep -q 'LIMIT = 20' src/module_0.py\n"}


def _format_module(module_index: int) -> str:
    functions = (
        f"def convert_{index}(records, scale):\n"
        f'    """Return the records of module {module_index} that are below the limit."""\n'
        f"    selected = [record for record in records if record < LIMIT]\n"
        f"    return [record * scale + {index} for record in selected]\n"
        for index in range(FUNCTIONS_PER_MODULE)
    )
    return "\n\n".join(["LIMIT = 10\n", *functions])


def _read_module(index: int) -> MockResponse:
    return call_tool("Read", file_path=f"src/module_{index}.py")


def _edit_module(index: int, old: str = "LIMIT = 10", new: str = "LIMIT = 20") -> MockResponse:
    return call_tool("Edit", file_path=f"src/module_{index}.py", old_string=old, new_string=new)


def _list_migration_steps() -> list[MockResponse]:
    steps = [SEARCH]
    for batch in itertools.batched(range(MODULE_COUNT), 10, strict=True):
        steps += [step for index in batch for step in (_read_module(index), _edit_module(index))]
        steps.append(RUN_TESTS)
    return steps


WORKLOADS = [
    Workload("A small fix", [SEARCH, _read_module(0), _edit_module(0), RUN_TESTS]),
    Workload(
        "A feature with six-minute tests",
        [
            SEARCH,
            *map(_read_module, range(6)),
            *map(_edit_module, range(4)),
            call_tool("Write", file_path="src/feature.py", content=_format_module(MODULE_COUNT)[:4000]),
            RUN_TESTS,
            _edit_module(4),
            RUN_TESTS,
        ],
        test_seconds=360,
    ),
    Workload("A run through compactions", _list_migration_steps()),
]


class WorkloadScript:
    """Gives the workload's steps to the session that implements it, and the fewest steps to the others."""

    def __init__(self, workload: Workload) -> None:
        self.remaining_steps = list(workload.steps)

    def __call__(self, request: MockRequest) -> MockResponse:
        return self._select_response(request).with_options(hidden_tokens=THINKING_TOKENS)

    def _select_response(self, request: MockRequest) -> MockResponse:
        if request.purpose == "summary" or "create a detailed summary" in request.latest_user_text:
            return SUMMARY
        if not request.tools:
            return emit_text("A title")
        assert not any(result.is_error for result in request.results), request.latest_text
        if request.session.startswith("verifier"):
            return report_verdicts(request) if request.step else RUN_TESTS
        if request.session == "coordinator":
            return COORDINATOR_STEPS[request.step]
        if self.remaining_steps:
            return self.remaining_steps.pop(0)
        return FINISH if request.session == "solo" else HANDOVER
