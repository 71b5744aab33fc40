"""The rules by which an account's settings reject a request."""

from collections.abc import Mapping
from dataclasses import dataclass

from tests.mock_api.script import MockHttpError

_MODELS_THAT_NEED_RETENTION = ("claude-opus-5-6", "claude-fable-")


@dataclass
class MockAccount:
    """`workspace_id` is set for a key of a whole organization, whose requests must name a workspace."""

    workspace_id: str | None = None
    has_zero_retention: bool = False
    has_credit: bool = True

    def check_headers(self, headers: Mapping[str, str], is_post: bool) -> MockHttpError | None:
        if self.workspace_id and "anthropic-workspace-id" not in headers:
            return MockHttpError(400, "The anthropic-workspace-id header is required for this key.")
        if self.workspace_id and headers["anthropic-workspace-id"] != self.workspace_id:
            return MockHttpError(404, f"Workspace `{headers['anthropic-workspace-id']}` not found.")
        if is_post and not self.has_credit:
            return MockHttpError(400, "Your credit balance is too low to access the API.")
        return None

    def check_model(self, model: str) -> MockHttpError | None:
        if self.has_zero_retention and model.startswith(_MODELS_THAT_NEED_RETENTION):
            return MockHttpError(400, "Your organization must have data retention enabled to use this model.")
        return None
