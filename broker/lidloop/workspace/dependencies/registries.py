"""The registries that a project used when its goal started. Nothing is downloaded from any other host."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from lidloop.sandbox.hosts import get_url_endpoint
from lidloop.workspace.dependencies.ecosystems.base import Ecosystem
from lidloop.workspace.dependencies.manifests import ECOSYSTEMS
from lidloop.workspace.mirror.store import StoredResponse
from lidloop.workspace.state_files import load_state, save_state

MAX_INDEX_HEAD_BYTES = 1 << 16
# The links of a Python index page, and the download URL in a Cargo index's config.json.
INDEX_LINK = re.compile(rb'(?:href=|"(?:url|dl)":\s*)"(https?://[\w.:-]+)')
PACKAGE_URL_PATH = re.compile(r"(?!.*/\.\.?(/|$))[\w@.+!~/-]{1,300}", re.ASCII)


class Registry(msgspec.Struct, frozen=True):
    """`is_index` is false for a host that only serves the archives that an index links to."""

    ecosystem: str
    url: str
    is_index: bool = True


class Registries:
    """Calls `discover` on first use, and keeps the result in `state_file`."""

    def __init__(self, state_file: Path, discover: Callable[[], Awaitable[list[Registry]]]) -> None:
        self._state_file = state_file
        self._discover = discover
        self._registries: list[Registry] | None = None
        self._lock = asyncio.Lock()

    async def find_scheme(self, endpoint: str) -> str | None:
        async with self._lock:
            if self._registries is None:
                stored = load_state(self._state_file, list[Registry])
                self._registries = stored if stored is not None else await self._discover()
                save_state(self._state_file, self._registries)
        return next((urlsplit(registry.url).scheme for registry in self._find_registries(endpoint)), None)

    def add_linked_hosts(self, url: str, response: StoredResponse) -> None:
        for registry in self._find_registries(get_url_endpoint(url)):
            if registry.is_index and _get_ecosystem(registry).is_index_url(registry.url, url):
                with response.file.open("rb") as file:
                    origins = set(INDEX_LINK.findall(file.read(MAX_INDEX_HEAD_BYTES), response.body_offset))
                for origin in origins:
                    self._add_registry(Registry(registry.ecosystem, origin.decode(), is_index=False))

    def identify_package(self, url: str) -> tuple[Ecosystem, str] | None:
        """Return the package that `url` belongs to, or None if a package manager would not request it."""
        parts = urlsplit(url)
        if parts.query or parts.fragment or not PACKAGE_URL_PATH.fullmatch(path := unquote(parts.path)):
            return None
        names = {registry.ecosystem for registry in self._find_registries(get_url_endpoint(url))}
        for ecosystem in ECOSYSTEMS:
            if ecosystem.name in names and (package := ecosystem.parse_url_path(path)) is not None:
                return ecosystem, package
        return None

    def _add_registry(self, registry: Registry) -> None:
        assert self._registries is not None
        if is_registry_url(registry.url) and registry not in self._registries:
            self._registries.append(registry)
            save_state(self._state_file, self._registries)

    def _find_registries(self, endpoint: str) -> list[Registry]:
        return [registry for registry in self._registries or [] if get_url_endpoint(registry.url) == endpoint]


def is_registry_url(url: str) -> bool:
    with suppress(ValueError):
        return bool(re.fullmatch(r"https?://[^/\s]+\S*", url) and get_url_endpoint(url))
    return False


def _get_ecosystem(registry: Registry) -> Ecosystem:
    return next(ecosystem for ecosystem in ECOSYSTEMS if ecosystem.name == registry.ecosystem)
