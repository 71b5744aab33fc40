"""The control requests that connect a phone through an ntfy server."""

from msgspec import Struct

from lidloop.protocol.frames import Request

DEFAULT_NTFY_URL = "https://ntfy.sh"
ACCESS_TOKEN_VARIABLE = "NTFY_TOKEN"
PHONE_DISCLOSURE = (
    "Each notification's title and text leave this machine, with the goal's id and the name of its project "
    "directory. The text can be a goal's outcome, a model's question and options, or the reason for a pause. "
    "The server, and anyone who knows the topic, can read it and press its buttons."
)


class PhoneStatus(Struct):
    """The phone's subscription. `subscribe_url` is a secret, and is None if no phone is connected."""

    subscribe_url: str | None = None
    error: str = ""  # the latest failure, if the server is failing now


class GetPhoneStatus(Request[PhoneStatus]):
    """Get the current subscription."""


class ConnectPhone(Request[PhoneStatus]):
    """Send a test notification through the server at `url`, and keep the connection if that succeeds.

    None is the current server, or the public one. The topics are kept unless the server changes.
    `environment` supplies the access token, the proxy and the certificates.
    """

    url: str | None
    environment: dict[str, str]


class DisconnectPhone(Request[PhoneStatus]):
    """Stop sending notifications, forget the topics, and revoke every button."""
