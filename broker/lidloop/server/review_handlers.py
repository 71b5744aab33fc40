"""The handlers of the requests in `lidloop.protocol.review_requests`."""

from lidloop.orchestration import followups, pull_requests, queries, reviews
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol import review_requests as requests
from lidloop.protocol.frames import Route
from lidloop.protocol.records import GoalDetail


def get_review_routes(manager: GoalManager) -> list[Route[object]]:
    find_store = manager.find_store

    async def continue_goal(request: requests.Continue, _: object) -> GoalDetail:
        await followups.continue_goal(manager, store := find_store(request.goal), request)
        return queries.get_goal_detail(manager, store)

    return [
        requests.Continue.handled_by(continue_goal),
        requests.OpenCheckout.handled_by(
            lambda request, _: reviews.open_checkout(manager, find_store(request.goal), request.environment)
        ),
        requests.GetDiffStatistics.handled_by(
            lambda request, _: queries.get_diff_statistics(
                manager, find_store(request.goal), since_review=request.since_review
            )
        ),
        requests.Dismiss.handled_by(
            lambda request, _: reviews.dismiss_result(manager, find_store(request.goal), undo=request.undo)
        ),
        requests.PreviewPullRequest.handled_by(
            lambda request, _: pull_requests.preview_pull_request(manager, find_store(request.goal), request)
        ),
        requests.PublishPullRequest.handled_by(
            lambda request, _: pull_requests.publish_pull_request(manager, find_store(request.goal), request)
        ),
    ]
