"""A goal's package mirror: its recorded responses, its certificates and its client for the registries."""

import asyncio
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from lidloop.host import paths
from lidloop.sandbox.environment import CERTIFICATE_VARIABLES
from lidloop.workspace.mirror.store import ResponseStore, delete_expired_responses, is_immutable
lazy from lidloop.workspace.mirror.certificates import CertificateAuthority
lazy from lidloop.workspace.mirror.upstream import RegistryClient


class PackageMirror:
    """`environment` has the launching shell's proxy and certificate variables.

    The goals of one `repository_root` share their responses, so a cached baseline needs no new download.
    """

    def __init__(self, repository_root: str, environment: Mapping[str, str]) -> None:
        self._store_root = paths.get_data_directory() / "packages"
        self.store = ResponseStore(
            self._store_root / sha256(ascii(repository_root).encode()).hexdigest()[:16]
        )
        self._environment = environment
        self._client: RegistryClient | None = None

    @cached_property
    def authority(self) -> CertificateAuthority:
        return CertificateAuthority()

    @cached_property
    def trusted_pem(self) -> bytes:
        """The certificates that the launching shell trusts."""
        files = [self._environment.get(name) for name in CERTIFICATE_VARIABLES]
        if not self._environment.get("SSL_CERT_FILE"):
            system_files = (
                ssl.get_default_verify_paths().cafile,
                "/etc/ssl/cert.pem",
                "/etc/ssl/certs/ca-certificates.crt",
            )
            files.append(next((file for file in system_files if file and Path(file).is_file()), None))
        blocks = []
        for file in dict.fromkeys(filter(None, files)):
            with suppress(OSError):
                blocks += _extract_certificates(Path(file).read_bytes())
        return b"".join(dict.fromkeys(blocks))

    async def record_response(self, url: str, headers: Mapping[str, str]) -> None:
        """Download `url`, unless it is an archive that is already recorded. May raise `UpstreamError`."""
        if is_immutable(url) and (stored := self.store.find_response(url, "")) and stored.head.status == 200:
            return
        if self._client is None:
            self._client = RegistryClient(self.store, self._environment, self.trusted_pem)
            await asyncio.to_thread(delete_expired_responses, self._store_root)
        await self._client.record_response(url, headers)

    async def close(self) -> None:
        if client := self._client:
            self._client = None
            await client.close()


def _extract_certificates(pem: bytes) -> list[bytes]:
    """Return only the certificates, because sandboxes read them and `pem` may also have a private key."""
    begin, end = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
    return [begin + block.partition(end)[0] + end + b"\n" for block in pem.split(begin)[1:]]
