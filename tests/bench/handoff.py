"""Message latency to an idle session: `python -m tests.bench.handoff`

From the end of the reply in which one session writes, to the request in which the other, which was waiting,
has the message. Each message goes to a developer of its own, because the broker stops message loops.
"""

import time
from statistics import median

from lidloop.protocol import control
from tests.bench.harness import format_milliseconds, print_table, run_broker
from tests.mock_api.script import call_tool
from tests.mock_api.server import MockApiServer
from tests.support.mock_models import MockModelRegistry

MESSAGE_COUNT = 8


def main() -> None:
    models = MockModelRegistry()
    coordinator = models["coordinator"]
    seconds = []
    with run_broker() as harness, MockApiServer(models) as server:
        goal = harness.launch(server, team={"developers": MESSAGE_COUNT + 1})
        # One developer stays busy, or the goal would count as stalled.
        for number in range(MESSAGE_COUNT + 1):
            coordinator.call_expecting_success(
                "Assign", title=f"Part {number}", instructions="Wait for a message."
            )
        for name in (f"t{number + 1}" for number in range(MESSAGE_COUNT)):
            models[name].send_response(call_tool("Wait"))
            while not any(
                session.id == name and session.state == "waiting"
                for session in harness.call(control.GetGoal(goal)).sessions
            ):
                time.sleep(0.01)
            time.sleep(0.2)
            sender_request = coordinator.request
            coordinator.call_expecting_success("SendMessage", to=name, message="Go ahead.")
            receiver_request = models[name].request
            assert "Go ahead." in receiver_request.latest_text
            seconds.append(receiver_request.received_at - sender_request.answered_at)
        harness.clear()
        models.release()
    figure = "{} ({} to {})".format(
        *(format_milliseconds(statistic(seconds)) for statistic in (median, min, max))
    )
    print_table(
        ["Measure", f"Median and range of {MESSAGE_COUNT}"], [["Reply to idle receiver's request", figure]]
    )


if __name__ == "__main__":
    main()
