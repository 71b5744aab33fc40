"""Model request errors, classified by how the caller recovers from them."""


class ModelError(Exception):
    """A request failed because of the server or the network, and not because of a bug."""


class TransientModelError(ModelError):
    """The same request may succeed after a delay. `retry_after_seconds` is the delay that the server set."""

    def __init__(self, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class ModelConnectionError(TransientModelError):
    """No server was reached, so frequent retries add no load and cost nothing."""


class UnexpectedPeerError(TransientModelError):
    """Something other than the Messages API answered, such as a proxy or a captive portal.

    It may pass, but it is retried only a limited number of times. `remedy` applies after that.
    """

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class AccountError(ModelError):
    """The key, the credit, the model or a connection setting needs the user. `remedy` may say how."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy


class ModelUnavailableError(AccountError):
    """The account cannot use the requested model, but may be able to use another."""


class ContentFilterError(ModelError):
    """A filter blocked the output. Another response to the same request may pass."""


class ContextOverflowError(ModelError):
    """The prompt is too long. The request may succeed after compaction."""


class ThinkingSignatureError(ModelError):
    """A thinking block does not match the conversation. The request may succeed without thinking blocks."""


class InvalidRequestError(ModelError):
    """The server rejected the request, and will reject it again if it is unchanged."""
