"""API keys, network settings and goal secrets. They are kept in memory and never written to the store."""

import asyncio
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from lidloop.contract.config_file import ConfigFile
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.host import api_keys
from lidloop.host.secret_cache import SecretCache
from lidloop.model.connection import (
    ConnectionSettings,
    NetworkSettings,
    is_connection_variable,
    parse_network_settings,
    select_network_variables,
)


class CredentialStore:
    """Resolves the connection settings and secrets of each goal.

    An environment's key, headers, proxy and certificates apply only to the server that the same environment
    selects. Creating the store removes the ANTHROPIC_* variables from this process, because the SDK would
    apply them to every server. Each of `key_deletion_listeners` receives the id of a goal that loses its key.
    """

    def __init__(self, config_file: ConfigFile) -> None:
        self._config_file = config_file
        self.key_deletion_listeners: list[Callable[[str], None]] = []
        self._cache = SecretCache()
        self._model_config = config_file.load_or_default().model
        self._keyring_keys: dict[str, str] = {}
        self._broker_environment = dict(os.environ)
        self._broker_url = self._find_server_url(self._broker_environment)
        for name in self._broker_environment:
            if name.startswith("ANTHROPIC_"):
                del os.environ[name]

    def store_from_environment(
        self, goal_id: str, url: str, secret_names: list[str], environment: Mapping[str, str]
    ) -> bool:
        """Store what the environment of a launch or a resume provides, and return whether it has a key.

        A variable that `environment` lacks keeps its stored value.
        """
        api_key, new_variables = _get_api_key(environment), select_network_variables(environment)
        # An invalid config.toml is an error only if there are settings whose server must be determined.
        if api_key or new_variables:
            is_same_server = api_keys.get_server_url(self._config_file.load(), environment) == url
        else:
            is_same_server = self._find_server_url(environment) == url
        if is_same_server:
            variables = (self._load_variables(f"network {goal_id}") or {}) | new_variables
            parse_network_settings(url, variables)  # reject invalid values before they replace valid ones
            self._cache.put(f"network {goal_id}", json.dumps(variables))
            if api_key:
                self._cache.put(f"key {goal_id}", api_key)
        if proxy_variables := _select_proxy_variables(environment):
            self._cache.put(f"proxy {goal_id}", json.dumps(proxy_variables))
        if secrets := {name: environment[name] for name in secret_names if name in environment}:
            self._cache.put(f"secrets {goal_id}", json.dumps(secrets))
        return is_same_server and bool(api_key)

    def add_goal_secrets(self, goal_id: str, secret_names: list[str], environment: Mapping[str, str]) -> None:
        """Store the variables of `environment` that `secret_names` lists and the goal does not have yet."""
        if secrets := {name: environment[name] for name in secret_names if name in environment}:
            stored = self._load_variables(f"secrets {goal_id}") or {}
            self._cache.put(f"secrets {goal_id}", json.dumps(secrets | stored))

    def delete_goal_key(self, goal_id: str) -> None:
        self._cache.put(f"key {goal_id}", None)
        for listener in self.key_deletion_listeners:
            listener(goal_id)

    def delete_goal_secrets(self, goal_id: str) -> None:
        self.delete_goal_key(goal_id)
        self._cache.put(f"network {goal_id}", None)
        self._cache.put(f"secrets {goal_id}", None)
        self._cache.put(f"proxy {goal_id}", None)

    def get_goal_environment(self, store: GoalStore) -> dict[str, str]:
        """Return the goal's variables. After a reboot its secrets come from the broker's environment."""
        secret_names = store.contract.permissions.secrets
        broker_secrets = {
            name: value for name, value in self._broker_environment.items() if name in secret_names
        }
        return (
            store.settings.environment | broker_secrets | (self._load_variables(f"secrets {store.id}") or {})
        )

    def get_project_environment(self, store: GoalStore) -> dict[str, str]:
        """Return the goal's variables and the proxy for its package downloads, which no command receives."""
        proxy_variables = self._load_variables(f"proxy {store.id}")
        if proxy_variables is None:
            proxy_variables = _select_proxy_variables(self._broker_environment)
        return proxy_variables | self.get_goal_environment(store)

    def get_broker_environment(self) -> dict[str, str]:
        """Return the broker's initial variables, without connection settings if their server has changed."""
        is_same_server = self._find_server_url(self._broker_environment) == self._broker_url
        return {
            name: value
            for name, value in self._broker_environment.items()
            if is_same_server or not is_connection_variable(name)
        }

    async def get_keyring_key(self, url: str) -> str | None:
        if url not in self._keyring_keys and (api_key := await asyncio.to_thread(api_keys.load_key, url)):
            self._keyring_keys[url] = api_key
        return self._keyring_keys.get(url)

    async def resolve_shell_connection(self, url: str, environment: Mapping[str, str]) -> ConnectionSettings:
        """Return the settings that a goal launched from `environment` would get. `url` is its server."""
        network = self._resolve_network(url, select_network_variables(environment))
        return ConnectionSettings(url, _get_api_key(environment) or await self._find_key(url, {}), network)

    async def resolve_goal_connection(self, goal_id: str, url: str, *, is_launch: bool) -> ConnectionSettings:
        """Return the goal's settings, and store its key so that the goal keeps it.

        Settings that a reboot erased come from a later `login`, or else from the broker's environment.
        """
        fallback = self._broker_environment if url == self._broker_url and not is_launch else {}
        api_key = self._cache.get(f"key {goal_id}") or await self._find_key(url, fallback)
        variables = self._load_variables(f"network {goal_id}")
        if variables is None:
            variables = self._load_variables(f"login-network {url}") or select_network_variables(fallback)
        settings = ConnectionSettings(url, api_key, self._resolve_network(url, variables))
        self._cache.put(f"key {goal_id}", api_key)
        return settings

    def build_login_connection(
        self, url: str, api_key: str, environment: Mapping[str, str]
    ) -> ConnectionSettings:
        """Return the settings with which `api_key` is validated."""
        network = self._resolve_network(url, self._select_variables_for_server(url, environment))
        return ConnectionSettings(url, api_key, network)

    def store_login(self, url: str, api_key: str, environment: Mapping[str, str]) -> None:
        self._cache.put(f"login {url}", api_key)
        self._cache.put(
            f"login-network {url}", json.dumps(self._select_variables_for_server(url, environment))
        )

    def logout(self, url: str) -> None:
        self._cache.put(f"login {url}", None)
        self._cache.put(f"login-network {url}", None)
        self._keyring_keys.pop(url, None)

    async def _find_key(self, url: str, fallback_environment: Mapping[str, str]) -> str:
        api_key = self._cache.get(f"login {url}") or _get_api_key(fallback_environment)
        if api_key := api_key or await self.get_keyring_key(url) or "":
            return api_key
        raise LidloopError(
            f"There is no API key for {url}.",
            code=ErrorCode.API_KEY_MISSING,
            remedy=f"Run `lidloop login`, or set {api_keys.KEY_VARIABLES[0]}.",
        )

    def _resolve_network(self, url: str, variables: Mapping[str, str]) -> NetworkSettings:
        with suppress(LidloopError):  # while config.toml is invalid, its last valid proxy still applies
            self._model_config = self._config_file.load().model
        return parse_network_settings(url, variables, self._model_config)

    def _load_variables(self, cache_key: str) -> dict[str, str] | None:
        variables: dict[str, str] | None = json.loads(self._cache.get(cache_key) or "null")
        return variables

    def _select_variables_for_server(self, url: str, environment: Mapping[str, str]) -> dict[str, str]:
        return select_network_variables(environment) if self._find_server_url(environment) == url else {}

    def _find_server_url(self, environment: Mapping[str, str]) -> str | None:
        """Return the server that `environment` and config.toml select, or None if either is invalid."""
        try:
            return api_keys.get_server_url(self._config_file.load(), environment)
        except LidloopError:
            return None


def _select_proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    variables = select_network_variables(environment)
    return {name: value for name, value in variables.items() if name.endswith("_PROXY")}


def _get_api_key(environment: Mapping[str, str]) -> str:
    name = api_keys.find_key_variable(environment)
    return environment[name].strip() if name else ""
