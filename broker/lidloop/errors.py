"""The error type that is shown to users, and its stable codes."""

from enum import StrEnum, auto


class ErrorCode(StrEnum):
    """The cause of a `LidloopError`. Clients and tests branch on the code, never on the message."""

    UNKNOWN = auto()  # a reply from another build, with no code or an unknown one

    # Input
    INVALID_VALUE = auto()
    INVALID_FILE = auto()  # a goal, config, role or settings file cannot be parsed
    UNKNOWN_KEY = auto()
    LIMIT_EXCEEDED = auto()  # a size or count limit
    NOT_FOUND = auto()
    AMBIGUOUS_ID = auto()

    # Goals and results
    INVALID_STATE = auto()  # the goal's or checkpoint's state does not allow the operation
    PREFLIGHT_FAILED = auto()
    CONFLICT = auto()  # the operation would overwrite the user's changes
    UNDELIVERED_WORK = auto()  # the operation would delete the only copy of a goal's work

    # Messaging
    UNDELIVERABLE = auto()
    MUTED = auto()
    RATE_LIMITED = auto()
    MAILBOX_FULL = auto()
    NAME_IN_USE = auto()

    # Model server
    API_KEY_MISSING = auto()
    API_KEY_INVALID = auto()
    UNKNOWN_MODEL = auto()
    MODEL_REQUEST_FAILED = auto()

    # Host
    DISK_FULL = auto()
    IO_ERROR = auto()
    MISSING_PROGRAM = auto()
    SUBPROCESS_FAILED = auto()
    SANDBOX_UNAVAILABLE = auto()
    KEYRING_UNAVAILABLE = auto()
    PHONE_SERVER_FAILED = auto()

    # Broker
    BROKER_UNAVAILABLE = auto()
    BROKER_START_FAILED = auto()
    BUILD_MISMATCH = auto()
    STORE_DAMAGED = auto()
    STORE_TOO_NEW = auto()
    INVALID_REQUEST = auto()
    INTERNAL = auto()


class LidloopError(Exception):
    """An error that the user can act on. `str(error)` is the message followed by the remedy.

    `message` states the cause. `remedy` states the fix and may name a CLI command. For an invalid setting,
    `field` is its key, such as "budget.time", and `source` is the path of its file; both prefix the text.
    """

    def __init__(
        self,
        message: str,
        *,
        code: ErrorCode,
        remedy: str = "",
        field: str = "",
        source: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.remedy = remedy
        self.field = field
        self.source = source

    def __str__(self) -> str:
        text = ": ".join(filter(None, (self.source, self.field, self.message)))
        separator = "\n" if "\n" in self.message else " "
        return f"{text}{separator}{self.remedy}" if self.remedy else text

    def with_location(self, *, field: str | None = None, source: str | None = None) -> LidloopError:
        """Return a copy of this error with `field` or `source` replaced."""
        return LidloopError(
            self.message,
            field=self.field if field is None else field,
            code=self.code,
            remedy=self.remedy,
            source=self.source if source is None else source,
        )
