"""The settings for connecting to one model server, and the environment variables that supply them."""

import sys
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from lidloop.contract.config import ModelConfig
from lidloop.contract.http_settings import normalize_proxy_url, split_header
from lidloop.errors import ErrorCode, LidloopError

WORKSPACE_HEADER = "anthropic-workspace-id"
HEADERS_VARIABLE = "ANTHROPIC_CUSTOM_HEADERS"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_PLAN_TOKEN_PREFIX = "sk-ant-oat"
_EMPTY_CONFIG = ModelConfig()
_MIN_SECRET_LENGTH = 9  # a local server's placeholder key may be any short word


@dataclass(frozen=True)
class NetworkSettings:
    """The extra headers, proxy and trusted certificates for one server. The first two may hold secrets."""

    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    proxy_url: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    ca_directory: str | None = None
    extra_ca_file: str | None = None  # trusted as well as the system's certificates, or the two above


@dataclass(frozen=True)
class ConnectionSettings:
    """Everything that a client uses to reach a server. A client reads nothing from its own environment."""

    url: str
    api_key: str = field(repr=False)
    network: NetworkSettings = NetworkSettings()

    def __post_init__(self) -> None:
        if not (self.api_key and self.api_key.isascii() and self.api_key.isprintable()):
            raise LidloopError(
                "The API key is empty or contains non-ASCII or control characters.",
                code=ErrorCode.API_KEY_INVALID,
                remedy="Copy the key again.",
            )
        if self.api_key.startswith(_PLAN_TOKEN_PREFIX):
            raise LidloopError(
                "The key is the sign-in token of a Claude plan, which Lidloop is not permitted to use.",
                code=ErrorCode.API_KEY_INVALID,
                remedy="Use an API key; see `lidloop login --help`.",
            )

    def redact_secrets(self, text: str) -> str:
        """Mask the key, header values and proxy password in `text`, which a server may have echoed."""
        secrets = [self.api_key, urlsplit(self.network.proxy_url or "").password or ""]
        for name, value in self.network.headers:
            if not name.lower().startswith("anthropic-"):  # these select features, and errors quote them
                secrets += value.split()
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "[redacted]")
        return text


def is_connection_variable(name: str) -> bool:
    """Return whether the variable `name` affects which server is used, or how it is reached."""
    return name.startswith("ANTHROPIC_") or name.upper() in _PROXY_VARIABLES or name in _CERTIFICATE_VARIABLES


def select_network_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `parse_network_settings` reads, with upper-case names and absolute paths."""
    variables = {}
    for name in (HEADERS_VARIABLE, *_PROXY_VARIABLES, *_CERTIFICATE_VARIABLES):
        value = environment.get(name)
        if name in _PROXY_VARIABLES:  # by convention the lower-case name takes precedence
            value = environment.get(name.lower(), value)
        if value and name in _CERTIFICATE_VARIABLES:
            value = str(Path(environment.get("PWD", ""), value))
        if value is not None:
            variables[name] = value.strip()
    return variables


def parse_network_settings(
    url: str, variables: Mapping[str, str], config: ModelConfig = _EMPTY_CONFIG
) -> NetworkSettings:
    """Return the settings for the server at `url`. `variables` take precedence over `config`.

    `variables` is a result of `select_network_variables`. If `config` names another server, its headers and
    workspace do not apply.
    """
    headers = list(_parse_headers(variables.get(HEADERS_VARIABLE, "")))
    if (config.base_url or url).rstrip("/") == url:
        workspace_headers = [(WORKSPACE_HEADER, config.workspace)] if config.workspace else []
        headers = [*config.headers, *workspace_headers, *headers]
    return NetworkSettings(
        tuple({name.lower(): (name, value) for name, value in headers}.values()),
        _select_proxy(url, variables, config.proxy),
        variables.get("SSL_CERT_FILE") or None,
        variables.get("SSL_CERT_DIR") or None,
        config.ca_file,
    )


def _parse_headers(text: str) -> tuple[tuple[str, str], ...]:
    headers = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if header := split_header(line):
            headers.append(header)
        elif line:  # the line may hold a secret, so the error does not quote it
            raise LidloopError(
                f"Line {line_number} of {HEADERS_VARIABLE} is not a valid HTTP header.",
                code=ErrorCode.INVALID_VALUE,
                remedy="Write one `Name: value` per line, in ASCII.",
            )
    return tuple(headers)


def _select_proxy(url: str, variables: Mapping[str, str], configured_proxy: str | None) -> str | None:
    server = urlsplit(url)
    if sys.platform == "darwin" and not configured_proxy and not any(map(variables.get, _PROXY_VARIABLES)):
        # The proxy in System Settings applies to every program of the user, and not to one shell.
        is_bypassed = urllib.request.proxy_bypass_macosx_sysconf(server.netloc)
        return None if is_bypassed else urllib.request.getproxies_macosx_sysconf().get(server.scheme)
    name = next(filter(variables.get, (f"{server.scheme.upper()}_PROXY", "ALL_PROXY")), None)
    if _is_proxy_bypassed(url, variables.get("NO_PROXY", "")):
        return None
    if name is None:
        return configured_proxy
    if proxy_url := normalize_proxy_url(variables[name]):
        return proxy_url
    raise LidloopError(  # the value may hold a password, so the error does not quote it
        f"{name} is not the URL of an HTTP or HTTPS proxy.",
        code=ErrorCode.INVALID_VALUE,
        remedy=f"Set it to `http://HOST:PORT`, or add {server.hostname} to NO_PROXY.",
    )


def _is_proxy_bypassed(url: str, no_proxy: str) -> bool:
    server = urlsplit(url)
    is_bypassed = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    # An entry matches with its port (`netloc`) or, for IPv6, without brackets (`hostname`).
    hosts = (server.netloc, server.hostname or "")
    return any(is_bypassed(host, {"no": entry.strip()}) for entry in no_proxy.split(",") for host in hosts)
