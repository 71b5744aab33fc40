"""Runs package managers in a sandbox that can reach the registries and that has no file of a session.

Its only inputs are the user's own settings and manifests that were reduced to package names and versions.
"""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from lidloop.contract.types import deny_all
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox.command import CommandResult
from lidloop.sandbox.proxy import NetworkProxy
from lidloop.sandbox.sandbox import Sandbox
from lidloop.sandbox.secrets import CREDENTIAL_PATTERN
from lidloop.workspace.dependencies.ecosystems.base import Files, MirrorSettings
from lidloop.workspace.dependencies.manifests import PARSE_ERRORS, InstallRoot, read_files, read_host_file
from lidloop.workspace.dependencies.registries import Registries, Registry, is_registry_url
from lidloop.workspace.layout import Layout
from lidloop.workspace.mirror.mirror import PackageMirror
from lidloop.workspace.mirror.server import MirrorMode, MirrorServer
from lidloop_resources import render_prompt
lazy from lidloop.workspace.mirror.certificates import write_java_trust_store
lazy from lidloop.workspace.mirror.upstream import UpstreamError

DOWNLOAD_TIMEOUT_SECONDS = 1800
PROBE_TIMEOUT_SECONDS = 45
MAX_OUTPUT_BYTES = 2000
MAX_PROBE_OUTPUT_BYTES = 30_000
MAX_PACKAGES = 200
SHARED_SETTINGS_PATTERNS = (".tool-versions",)


class MissedDownload(NamedTuple):
    """The outcome of downloading what a command missed."""

    has_progress: bool
    packages: list[str]
    errors: list[str]


class Downloader:
    """Fills a goal's mirror. `user_files` are the dependency files that the user has installed."""

    def __init__(
        self,
        create_layout: Callable[[str], Layout],
        roots: list[InstallRoot],
        user_files: Files,
        mirror: PackageMirror,
        registries_file: Path,
        *,
        is_start_trusted: bool,
    ) -> None:
        self.is_start_trusted = is_start_trusted
        self.roots = roots
        self.user_files = user_files
        self.mirror = mirror
        self._create_layout = create_layout
        self._registries = Registries(registries_file, self._discover_registries)
        self._completed_downloads: set[int] = set()
        self._lock = asyncio.Lock()

    def attach_mirror(self, layout: Layout, sandbox: Sandbox, mode: MirrorMode) -> MirrorServer:
        """Let `sandbox`, which has not started yet, reach the registries through the mirror."""
        build_variables = partial(self._prepare_sandbox, layout, sandbox.io_mount_path)
        sandbox.proxy.mirror = server = MirrorServer(self.mirror, self._registries, mode, build_variables)
        return server

    def build_variables(self, settings: MirrorSettings) -> dict[str, str]:
        variables: dict[str, str] = {}
        for root in self.roots:
            with suppress(*PARSE_ERRORS):
                variables |= root.ecosystem.build_variables(root.select_files(self.user_files), settings)
        return variables

    async def download_packages(self, root: InstallRoot, files: Files, packages: list[str]) -> list[str]:
        """Download the dependencies of `files`, and `packages`, unless that was done. Return the errors."""
        ecosystem = root.ecosystem
        packages = ecosystem.filter_packages(packages)[:MAX_PACKAGES]
        try:
            script = ecosystem.build_download_script(root.select_files(self.user_files), files, packages)
            sanitized = ecosystem.sanitize_files(files)
        except PARSE_ERRORS:
            return []  # the package manager reports the syntax error when the session runs it
        key = hash((root, script, *sorted(sanitized.items())))
        async with self._lock:
            if key in self._completed_downloads:
                return []
            await self._registries.find_scheme("")
            result, server = await self._run_script(
                root, sanitized, script, MirrorMode.RECORD, ecosystem.refuses_source_archives(files)
            )
            if result.exit_code == 0 and not server.upstream_errors:
                self._completed_downloads.add(key)
                return []
        errors = [
            render_prompt("dependencies.registry_failed", origin=origin, error=error)
            for origin, error in server.upstream_errors.items()
        ]
        return errors or [render_prompt("dependencies.download_failed", output=result.output.strip())]

    async def download_missed(self, missed_urls: Mapping[str, str], files: Files) -> MissedDownload:
        """Download the packages that `missed_urls` belong to, and their dependencies."""
        identified = {url: match for url in missed_urls if (match := self._registries.identify_package(url))}
        errors: dict[str, str] = {}

        async def record_url(url: str) -> None:
            # Of the request's headers, only a media type that package managers use leaves this machine.
            media_types = re.findall(
                r"application/vnd\.(?:npm\.install-v1|pypi\.simple\.v1)\+json", missed_urls[url]
            )
            try:
                await self.mirror.record_response(
                    url, {"accept": ", ".join([*media_types[:1], "*/*; q=0.1"])}
                )
            except UpstreamError as error:
                origin = "/".join(url.split("/")[:3])
                errors[origin] = render_prompt(
                    "dependencies.registry_failed", origin=origin, error=str(error)
                )
            if response := self.mirror.store.find_response(url, ""):
                self._registries.add_linked_hosts(url, response)

        def get_status(url: str) -> int:
            return response.head.status if (response := self.mirror.store.find_response(url, "")) else 0

        await asyncio.gather(*map(record_url, identified))
        # A package manager may have a granted credential for a URL that the registry has just refused.
        available_packages = [
            identified[url] for url in identified if get_status(url) < HTTPStatus.BAD_REQUEST
        ]
        for root in {root.ecosystem: root for root in reversed(self.roots)}.values():
            if packages := [
                package
                for ecosystem, package in available_packages
                if ecosystem is root.ecosystem and package
            ]:
                await self.download_packages(root, root.select_files(files), packages)
        names = sorted({package for _, package in available_packages if package})
        has_progress = any(map(get_status, identified))
        return MissedDownload(
            has_progress, names, [] if all(map(get_status, identified)) else list(errors.values())
        )

    async def _discover_registries(self) -> list[Registry]:
        """Ask each package manager. Every request of a probe is refused, so nothing leaves this machine."""
        registries = []
        for root in self.roots:
            ecosystem, files = root.ecosystem, root.select_files(self.user_files)
            with suppress(*PARSE_ERRORS):
                script = f"{{\n{ecosystem.build_probe_script(files)}\n}} 2>/dev/null"
                result, server = await self._run_script(
                    root, ecosystem.sanitize_files(files), script, MirrorMode.DISCOVER
                )
                urls = [
                    *server.missed_urls,
                    *result.output.splitlines(),
                    *ecosystem.list_registry_urls(files),
                ]
                urls = [re.sub(r"(?<=://)[^/]*@", "", url) for url in urls]
                registries += [Registry(ecosystem.name, url) for url in filter(is_registry_url, urls)]
        return list(dict.fromkeys(registries))

    async def _run_script(
        self,
        root: InstallRoot,
        files: Files,
        script: str,
        mode: MirrorMode,
        refuses_source_archives: bool = False,
    ) -> tuple[CommandResult, MirrorServer]:
        layout = self._create_layout(f".download-{os.urandom(4).hex()}")
        sandbox = Sandbox(
            layout.directory,
            lambda: replace(layout.build_policy(), host_ports=[]),
            layout.build_environment(),
            NetworkProxy([], deny_all),
            confined=True,
        )
        server = self.attach_mirror(layout, sandbox, mode)
        server.refuses_source_archives = refuses_source_archives
        try:
            await layout.create_directories()
            (layout.tree / layout.snapshot.origin.prefix).mkdir(parents=True, exist_ok=True)
            directory = layout.directory / "tmp/download"
            directory.mkdir()
            for path, content in (
                files | _read_user_settings(layout.repository_root / root.prefix, root)
            ).items():
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_bytes(content)
            project = quote(str(layout.sandbox_repository_root / root.prefix))
            command = f'project={project}; cd "${{TMPDIR:-/tmp}}/download" || exit\n{script}'
            if mode == MirrorMode.DISCOVER:
                return await sandbox.run(command, PROBE_TIMEOUT_SECONDS, MAX_PROBE_OUTPUT_BYTES), server
            return await sandbox.run(command, DOWNLOAD_TIMEOUT_SECONDS, MAX_OUTPUT_BYTES), server
        finally:
            await sandbox.close()
            await delete_tree(layout.directory)

    def _prepare_sandbox(self, layout: Layout, io_mount_path: Path, proxy_port: int) -> dict[str, str]:
        """Write the certificates that the sandbox trusts, and return the variables that select them."""
        bundle = self.mirror.authority.certificate_pem + self.mirror.trusted_pem
        (layout.directory / "io/certificates.pem").write_bytes(bundle)
        settings = MirrorSettings(
            proxy_port,
            f"{io_mount_path}/certificates.pem",
            f"{io_mount_path}/certificates.p12",
            layout.environment,
        )
        variables = self.build_variables(settings)
        if any(settings.java_trust_store_path in value for value in variables.values()):
            write_java_trust_store(bundle, layout.directory / "io/certificates.p12")
        return variables


def _read_user_settings(directory: Path, root: InstallRoot) -> Files:
    """Read the package manager's settings from the user's working tree, without their credentials."""
    patterns = (*root.ecosystem.settings_patterns, *SHARED_SETTINGS_PATTERNS)
    paths = (str(file.relative_to(directory)) for pattern in patterns for file in directory.glob(pattern))
    settings = read_files(paths, lambda path: read_host_file(directory / path))
    return {
        path: content
        if path.endswith("js")
        else b"".join(line for line in content.splitlines(True) if not CREDENTIAL_PATTERN.search(line))
        for path, content in settings.items()
    }
