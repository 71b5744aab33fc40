"""The ntfy server and topics. They are secrets, so they have a private file and are not in config.toml."""

import secrets
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from lidloop.contract.values import parse_url
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.model.connection import HEADERS_VARIABLE, parse_network_settings, select_network_variables
from lidloop.protocol.phone import ACCESS_TOKEN_VARIABLE, DEFAULT_NTFY_URL

TOPIC_PREFIX = "lidloop-"
REPLY_TOPIC_PREFIX = "lidloop-reply-"
TOPIC_ENTROPY_BYTES = 16


class NtfySettings(Struct, frozen=True):
    """One connection. The phone subscribes to `topic`, and its buttons publish to `reply_topic`."""

    url: str = field(name="url")
    topic: str = field(name="topic")
    reply_topic: str = field(name="reply_topic")
    access_token: str = field(default="", name="access_token")
    proxy_url: str | None = field(default=None, name="proxy_url")
    ca_file: str | None = field(default=None, name="ca_file")
    ca_directory: str | None = field(default=None, name="ca_directory")

    @property
    def subscribe_url(self) -> str:
        return f"{self.url}/{self.topic}"

    @property
    def reply_url(self) -> str:
        return f"{self.url}/{self.reply_topic}"


def get_settings_path() -> Path:
    return paths.get_data_directory() / "ntfy.json"


def build_settings(
    url: str | None, environment: Mapping[str, str], current: NtfySettings | None
) -> NtfySettings:
    """Return the settings for the server at `url`. Only the same server inherits from `current`."""
    url = (parse_url(url or "") or (current.url if current else DEFAULT_NTFY_URL)).rstrip("/")
    if current is None or current.url != url:
        topic, reply_topic = (
            prefix + secrets.token_hex(TOPIC_ENTROPY_BYTES) for prefix in (TOPIC_PREFIX, REPLY_TOPIC_PREFIX)
        )
        current = NtfySettings(url, topic, reply_topic)
    # A token in the environment is for the user's own server, so the public default never receives it.
    access_token = environment.get(ACCESS_TOKEN_VARIABLE, "").strip() if url != DEFAULT_NTFY_URL else ""
    if not (access_token.isascii() and access_token.isprintable()):
        raise LidloopError(
            f"{ACCESS_TOKEN_VARIABLE} contains non-ASCII or control characters.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Copy the token again.",
        )
    network = parse_network_settings(url, select_network_variables(environment) | {HEADERS_VARIABLE: ""})
    return NtfySettings(
        url,
        current.topic,
        current.reply_topic,
        access_token or current.access_token,
        network.proxy_url,
        network.ca_file,
        network.ca_directory,
    )
