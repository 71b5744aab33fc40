"""The pool of model clients."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.credentials import CredentialStore
from lidloop.goal.store import GoalStore
from lidloop.model.client import ModelClient
from lidloop.model.connection import ConnectionSettings
from lidloop.model.errors import AccountError, ModelError, UnexpectedPeerError
from lidloop.model.prices import find_model
from lidloop.orchestration.demo import create_demo_client
lazy from lidloop.model.anthropic_client import AnthropicClient


class ModelClientPool:
    """Provides one client for each distinct `ConnectionSettings`, so that its users share a rate limit.

    A client and its key are dropped with their last owner: a goal, until its key is deleted, or an
    `open_client` block.
    """

    def __init__(self, credentials: CredentialStore) -> None:
        self._credentials = credentials
        self._clients: dict[ConnectionSettings, ModelClient] = {}
        self._settings_by_owner: dict[object, ConnectionSettings] = {}
        credentials.key_deletion_listeners.append(self._release_client)
        self.sdk_loaded = asyncio.ensure_future(asyncio.to_thread(_import_sdk))

    def __len__(self) -> int:
        return len(self._clients)

    async def connect_goal(self, goal_id: str, url: str) -> ModelClient:
        """Return the client of a goal that is being launched."""
        settings = await self._credentials.resolve_goal_connection(goal_id, url, is_launch=True)
        return await self._acquire_client(goal_id, settings)

    async def get_goal_client(self, store: GoalStore) -> ModelClient:
        """Return the client of a stored goal. Raise `AccountError` if its settings are missing or invalid."""
        if store.goal.demo:
            return create_demo_client()
        url = store.settings.base_url
        try:
            settings = await self._credentials.resolve_goal_connection(store.id, url, is_launch=False)
            return await self._acquire_client(store.id, settings)
        except LidloopError as error:
            raise AccountError(str(error)) from error

    @asynccontextmanager
    async def open_client(self, settings: ConnectionSettings) -> AsyncIterator[ModelClient]:
        """Provide a client for requests that belong to no goal."""
        owner = object()
        try:
            yield await self._acquire_client(owner, settings)
        finally:
            self._release_client(owner)

    async def login(self, url: str, api_key: str, environment: Mapping[str, str]) -> None:
        """Validate `api_key` with the server, through the network settings of `environment`, and keep it."""
        settings = self._credentials.build_login_connection(url, api_key, environment)
        try:
            async with self.open_client(settings) as client:
                await client.validate_credentials()
        except AccountError as error:
            raise LidloopError(
                f"{url} rejected the API key ({error}).",
                code=ErrorCode.API_KEY_INVALID,
                remedy=error.remedy or "Check the key and try again.",
            ) from None
        except ModelError as error:
            raise LidloopError(
                f"The API key could not be validated: {error}.",
                code=ErrorCode.MODEL_REQUEST_FAILED,
                remedy=error.remedy
                if isinstance(error, UnexpectedPeerError)
                else "Check the server URL and the network.",
            ) from None
        self._credentials.store_login(url, api_key, environment)

    def close_idle_connections(self) -> None:
        for client in self._clients.values():
            client.close_idle_connections()

    def handle_system_wake(self) -> None:
        for client in self._clients.values():
            client.handle_system_wake()

    async def _acquire_client(self, owner: object, settings: ConnectionSettings) -> ModelClient:
        create_client = await asyncio.shield(self.sdk_loaded)
        if self._settings_by_owner.get(owner) != settings:
            self._release_client(owner)
        if settings not in self._clients:
            self._clients[settings] = create_client(settings)
        self._settings_by_owner[owner] = settings
        return self._clients[settings]

    def _release_client(self, owner: object) -> None:
        settings = self._settings_by_owner.pop(owner, None)
        if settings and settings not in self._settings_by_owner.values():
            self._clients.pop(settings).close_idle_connections()


def _import_sdk() -> Callable[[ConnectionSettings], ModelClient]:
    """Resolve the lazy imports of the SDK and the price list, which take seconds. This runs on a thread."""
    client_type = AnthropicClient
    find_model("sonnet")
    gc.freeze()  # otherwise each full collection traverses the SDK's objects, and blocks every session
    return client_type
