"""The handlers of the requests in `lidloop.protocol.launch_requests`."""

from lidloop.orchestration import intake, queries
from lidloop.orchestration.amender import GoalAmender
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.frames import Route
from lidloop.protocol.launch_requests import Amend, FetchIssue, Requeue, SuggestChecks
from lidloop.protocol.records import GoalDetail


def get_launch_routes(manager: GoalManager) -> list[Route[object]]:
    amender = GoalAmender(manager)

    async def amend_goal(request: Amend, _: object) -> GoalDetail:
        store = await amender.amend_goal(manager.find_store(request.goal).id, request)
        return queries.get_goal_detail(manager, store)

    return [
        Amend.handled_by(amend_goal),
        Requeue.handled_by(
            lambda request, _: manager.queue.requeue_goal(manager.find_store(request.goal), request)
        ),
        SuggestChecks.handled_by(lambda request, _: intake.find_checks(manager, request.project_directory)),
        FetchIssue.handled_by(lambda request, _: intake.fetch_issue(request)),
    ]
