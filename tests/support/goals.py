"""A goal on a real broker, with its own mock API server."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from lidloop.contract.config import load_config
from lidloop.contract.goalfile import build_contract
from lidloop.protocol import control
from lidloop.protocol.launch import generate_goal_id
from lidloop.protocol.records import ENDED_STATES, Checkpoint, Event, GoalDetail
from tests.mock_api.script import ScriptEntry, call_tool, emit_text, report_verdicts, resolve_entry
from tests.mock_api.server import MockApiServer
from tests.support.broker import BrokerHarness
from tests.support.isolation import API_KEY
from tests.support.mock_models import MockModel, MockModelRegistry
from tests.support.projects import CHECK, run_git

OUTCOME = "The answer is 42"
FIX = call_tool("Edit", file_path="answer.txt", old_string="41", new_string="42")
FINISH = call_tool("Finish", status="done", summary="The answer is now 42.")
WAIT = call_tool("Wait")
SOLVE = {"solo": [FIX, FINISH, WAIT]}
"""The scripts of a solo goal that ends in the state `done`."""


class GoalHarness:
    """A goal with its mock API server, and helpers to drive and inspect it.

    `scripts` maps session name patterns, or "summary", to scripts; None selects a `MockModel`. By default
    verifiers pass every item, summaries are constant, and every other session is a `MockModel`.
    """

    def __init__(
        self,
        broker: BrokerHarness,
        project_directory: Path,
        scripts: dict[str, ScriptEntry | None],
        **server_options,
    ) -> None:
        self.id = generate_goal_id()
        self.broker = broker
        self.project_directory = project_directory
        self._scripts = scripts | {
            "verifier-*": scripts.get("verifier-*", report_verdicts),
            "summary": scripts.get("summary", emit_text("The work goes on.")),
        }
        self._mock_models = MockModelRegistry()
        self.server = MockApiServer(self._respond, **{"key": API_KEY} | server_options).start()
        self.environment = {"ANTHROPIC_BASE_URL": self.server.url, "ANTHROPIC_API_KEY": API_KEY}

    def launch(
        self, environment: dict[str, str] | None = None, request_fields: dict | None = None, **table
    ) -> GoalHarness:
        """Launch the goal file `table`. By default the goal is solo and must set answer.txt to 42."""
        table = {"outcome": OUTCOME, "done": {"checks": [CHECK]}, "team": {"developers": 0}} | table
        contract = build_contract(
            table, self.project_directory, load_config(self.broker.home / "config.toml")
        )
        variables = self.broker.environment | self.environment | (environment or {})
        self.broker.call(control.Launch(self.id, contract, variables, **request_fields or {}))
        return self

    def close(self) -> None:
        self._mock_models.release()
        self.server.close()

    def get_model(self, session: str) -> MockModel:
        return self._mock_models[session]

    def send_request(self, request, *arguments, **options):
        """Send a control request for this goal: `goal.send_request(control.Pause)`."""
        return self.broker.call(request(self.id, *arguments, **options))

    def answer_checkpoint(self, checkpoint: Checkpoint, approve: bool = True, **options) -> Checkpoint:
        return self.broker.call(control.Answer(checkpoint.id, approve, **options))

    def get_detail(self) -> GoalDetail:
        return self.send_request(control.GetGoal)

    def get_events(self, *kinds: str) -> list[Event]:
        return self.send_request(control.GetEvents, kinds=list(kinds), limit=100_000).events

    def read_result_file(self, path: str) -> str:
        """Return the content of `path` on the result branch."""
        return run_git(self.project_directory, "show", f"lidloop/{self.id}:{path}")

    def wait_until(self, predicate: Callable[[GoalDetail], object], *kinds: str):
        """Evaluate `predicate` after each event of `kinds` until it is true. Fail if the goal ends first."""
        seq = self.broker.call(control.ListGoals(ended=0)).seq
        while not (value := predicate(detail := self.get_detail())):
            assert detail.state not in ENDED_STATES, f"The goal is {detail.state}: {detail.detail}"
            seq = self.send_request(control.GetEvents, after=seq, wait=True, kinds=list(kinds)).seq
        return value

    def wait_for_state(self, state: str, reason: str | None = None) -> GoalDetail:
        return self.wait_until(
            lambda goal: goal.state == state and reason in (None, goal.reason) and goal, "state"
        )

    def wait_for_checkpoint(self) -> Checkpoint:
        return self.wait_until(
            lambda goal: [checkpoint for checkpoint in goal.checkpoints if checkpoint.state == "open"]
        )[0]

    def wait_for_event(self, kind: str, count: int = 1) -> Event:
        """Wait for `count` events of `kind`, and return the last of them."""
        return self.wait_until(lambda _: self.get_events(kind)[count - 1 :], kind, "state")[0]

    def wait_for_idle_sessions(self, *sessions: str) -> None:
        self.wait_until(
            lambda goal: (
                {session.id for session in goal.sessions if session.state == "waiting"} >= set(sessions)
            )
        )

    def format_recent_events(self) -> str:
        """Format the end of the event log, for the output of a failed test."""
        events = self.send_request(control.GetEvents, last=True, limit=60).events
        return "\n".join(
            f"{event.session:12} {event.kind:10} {event.text[:300]!r}"
            for event in events
            if event.kind != "spend"
        )

    def _respond(self, request):
        name = "summary" if request.purpose == "summary" else request.session
        script = next(
            (script for pattern, script in self._scripts.items() if fnmatchcase(name, pattern)), None
        )
        return resolve_entry(script or self._mock_models, request)
