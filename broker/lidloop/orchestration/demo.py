"""The demo: a sample project, and the script that plays its team.

Each response depends only on its request, so the sessions can run in any order and survive a restart.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lidloop.contract.types import BudgetAmounts, Contract, DoneConfig, TeamConfig
from lidloop.model.content import TextBlock, ToolCall
from lidloop.model.request import RequestPurpose
from lidloop.model.scripted import ScriptedClient, ScriptInput, ScriptOutput
from lidloop_resources import RESOURCE_DIRECTORY

SECONDS_PER_TOKEN = 0.018  # slow enough for the user to follow

TASK_TITLES = {"t1": "Split without losing a cent", "t2": "Print the receipt"}
TEST_COMMANDS = {"t1": "python3 -m unittest tests.test_split", "t2": "python3 -m unittest tests.test_receipt"}
UNITS_QUESTION = "Does shares() give me cents or dollars?"
UNITS_ANSWER = "Whole cents, as integers."
REMAINDER_QUESTION = "$10.00 among three leaves a cent over. Who pays it?"
FIRST_PAY_DECISION = "The user chose: those named first pay the odd cents."
LAST_PAY_DECISION = "The user chose: those named last pay the odd cents."
REWORK_REASON = "450 cents print as $4.5. Always show two digits."

SPLIT_SOURCE = """share, remainder = divmod(total, len(people))
    extra_payers = {payers}[:remainder]
    return {{name: share + (name in extra_payers) for name in people}}"""
RECEIPT_SOURCE = r'return "\n".join(f"{name} ${cents / 100}" for name, cents in shares.items())'


def create_project(directory: Path) -> Contract:
    """Create the sample repository in `directory`, and return the demo's contract."""
    shutil.copytree(RESOURCE_DIRECTORY / "demo", directory, ignore=shutil.ignore_patterns("__pycache__"))
    (directory / ".gitignore").write_text("__pycache__/\n")
    # The user's git configuration could require a signature or run hooks.
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Lidloop", "-c", "user.email=demo@lidloop.invalid"]
    for arguments in ["init", "-b", "main"], ["add", "."], ["commit", "-m", "Start the sample project"]:
        subprocess.run([*git, *arguments], cwd=directory, env=environment, check=True, capture_output=True)
    return Contract(
        outcome="A dinner bill splits to the exact cent and prints as a receipt",
        project_directory=str(directory),
        constraints=["Use only the standard library"],
        done=DoneConfig(checks=["python3 -m unittest"]),
        budget=BudgetAmounts(seconds=600, tokens=200_000, cost=2),
        team=TeamConfig(developers=2),
    )


def create_demo_client() -> ScriptedClient:
    return ScriptedClient(select_response, SECONDS_PER_TOKEN)


def select_response(request: ScriptInput) -> ScriptOutput:
    """Return the first response of the session's script that is not yet in its transcript, or else Wait."""
    if request.purpose is RequestPurpose.SUMMARY:
        return [TextBlock("The scripted model writes no summaries.")]
    scripts = {"coordinator": _play_coordinator, "t1": _play_split_developer, "t2": _play_receipt_developer}
    responses = scripts.get(request.session, _play_verifier)(request)
    return next((blocks for blocks in responses if not _is_completed(request, blocks)), [_call_tool("Wait")])


def _play_coordinator(request: ScriptInput) -> Iterator[ScriptOutput]:
    yield TextBlock("First I will list the files."), _call_tool("Glob", pattern="**/*.py")
    plan = "t1 makes shares() add up. t2 writes receipt(). They touch different files."
    yield [_call_tool("Plan", text=plan)]
    for task, path in ("t1", "split.py"), ("t2", "receipt.py"):
        instructions = f"Make `{TEST_COMMANDS[task]}` pass."
        yield [_call_tool("Assign", title=TASK_TITLES[task], instructions=instructions, paths=[path])]
    if REMAINDER_QUESTION in request.text:
        question = "A bill can leave odd cents. May those named first pay them? If not, those named last do."
        yield (
            TextBlock("The contract does not say, so the user decides."),
            _call_tool("Checkpoint", question=question),
        )
    if answer := re.search(r"checkpoint \w+: (approved|denied)", request.text):
        decision = FIRST_PAY_DECISION if answer[1] == "approved" else LAST_PAY_DECISION
        yield (
            _call_tool("Note", text=decision, kind="decision"),
            _call_tool("SendMessage", to="t1", message=decision),
        )
    verified_tasks = [call.arguments["task"] for call in _get_successful_calls(request, "Verify")]
    for task in TASK_TITLES:
        if request.text.count(_format_handover(task)) > verified_tasks.count(task):
            yield (
                TextBlock(f"{task} has handed over. I will have it verified."),
                _call_tool("Verify", task=task),
            )
        if _format_verdict(task, passed=False) in request.text:
            yield [_call_tool("Resolve", task=task, verdict="rework", reason=REWORK_REASON)]
        if _format_verdict(task, passed=True) in request.text:
            yield [
                _call_tool("Resolve", task=task, verdict="accept", reason="The verifier saw its tests pass.")
            ]
    if all(_format_verdict(task, passed=True) in request.text for task in TASK_TITLES):
        summary = "shares() loses no cent, and receipt() prints a line for each person."
        yield TextBlock("Both tasks are merged."), _call_tool("Finish", status="done", summary=summary)


def _play_split_developer(request: ScriptInput) -> Iterator[ScriptOutput]:
    yield [_call_tool("Read", file_path="split.py")]
    yield (
        TextBlock("Rounding loses cents."),
        _call_tool("SendMessage", to="coordinator", message=REMAINDER_QUESTION),
    )
    if UNITS_QUESTION not in request.text:
        return
    yield [_call_tool("SendMessage", to="t2", message=UNITS_ANSWER)]
    if FIRST_PAY_DECISION in request.text or LAST_PAY_DECISION in request.text:
        old_source = "return {name: round(total / len(people)) for name in people}"
        payers = "people" if FIRST_PAY_DECISION in request.text else "people[::-1]"
        yield [_edit_file("split.py", old_source, SPLIT_SOURCE.format(payers=payers))]
        yield [_call_tool("Bash", command=TEST_COMMANDS["t1"])]
        yield [TextBlock(f"{_format_handover('t1')} shares() now assigns the odd cents, and its tests pass.")]


def _play_receipt_developer(request: ScriptInput) -> Iterator[ScriptOutput]:
    handover = _format_handover("t2")
    yield [_call_tool("Read", file_path="receipt.py")]
    yield (
        TextBlock("I need to know the units, and t1 owns that."),
        _call_tool("SendMessage", to="t1", message=UNITS_QUESTION),
    )
    if UNITS_ANSWER in request.text:
        yield [_edit_file("receipt.py", "raise NotImplementedError", RECEIPT_SOURCE)]
        yield [TextBlock(f"{handover} receipt() is written. It looked too simple to need a test run.")]
    if REWORK_REASON in request.text:
        yield [_edit_file("receipt.py", "/ 100}", "/ 100:.2f}")]
        yield [_call_tool("Bash", command=TEST_COMMANDS["t2"])]
        yield [TextBlock(f"{handover} Cents have two digits now, and this time I ran the tests.")]


def _play_verifier(request: ScriptInput) -> Iterator[ScriptOutput]:
    task = next((task for task, title in TASK_TITLES.items() if title in request.text), "the project")
    test_outputs = [result.text for _, result in request.get_tool_calls("Bash") if "\nRan " in result.text]
    if not test_outputs:
        command = TEST_COMMANDS.get(task, "python3 -m unittest")
        yield TextBlock("I will run the tests myself."), _call_tool("Bash", command=command)
        return
    passed = "\nOK" in test_outputs[-1]
    tested = {"verdict": "pass" if passed else "fail", "evidence": _format_verdict(task, passed=passed)}
    unverified = {"verdict": "unverified", "evidence": "A scripted model cannot read this."}
    first_message = next(block.text for block in request.blocks if isinstance(block, TextBlock))
    item_ids = re.findall(r"(?m)^- (task|outcome|(?:constraint|criterion|correction)-\d+):", first_message)
    items = [{"id": item_id} | (unverified if "correction" in item_id else tested) for item_id in item_ids]
    yield [_call_tool("Report", items=items)]


def _call_tool(tool_name: str, /, **arguments: object) -> ToolCall:
    return ToolCall("", tool_name, arguments)


def _edit_file(path: str, old_text: str, new_text: str) -> ToolCall:
    return _call_tool("Edit", file_path=path, old_string=old_text, new_string=new_text)


def _format_handover(task: str) -> str:
    return f"{task} is ready."


def _format_verdict(task: str, *, passed: bool) -> str:
    return f"The tests of {task} {'pass' if passed else 'fail'}."


def _is_completed(request: ScriptInput, response: ScriptOutput) -> bool:
    last_block = response[-1]
    if isinstance(last_block, TextBlock):
        return last_block in request.blocks
    if last_block.name == "Verify":  # it is repeated with equal arguments, so the script counts its calls
        return False
    return any(
        call.arguments == last_block.arguments for call in _get_successful_calls(request, last_block.name)
    )


def _get_successful_calls(request: ScriptInput, tool_name: str) -> list[ToolCall]:
    """An Edit that does not find its text counts too: an attempt that a pause interrupted has made it."""
    return [
        call
        for call, result in request.get_tool_calls(tool_name)
        if not result.is_error or "old_string is not in" in result.text
    ]
