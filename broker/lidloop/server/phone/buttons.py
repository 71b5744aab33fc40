"""The buttons of phone notifications. Each has an expiring, single-use token that is bound to one answer."""

import secrets
import time
from hashlib import sha256

from msgspec import Struct, field

from lidloop.contract.types import BudgetAmounts
from lidloop.store.database import Database
from lidloop.store.table import RecordTable

BUTTON_LIFETIME_SECONDS = 24 * 3600
TOKEN_ENTROPY_BYTES = 24


class CheckpointAnswer(Struct, tag="answer"):
    """One answer to one checkpoint."""

    checkpoint_id: str = field(name="checkpoint")
    approve: bool = field(name="approve")
    option: int | None = field(name="option")


class BudgetExtension(Struct, tag="extend"):
    """The default extension of one goal's budget. It applies only while `budget` is the exhausted budget."""

    goal_id: str = field(name="goal")
    budget: BudgetAmounts = field(name="budget")


type ButtonEffect = CheckpointAnswer | BudgetExtension


class Button(Struct):
    """A stored button. `sequence_id` identifies its notification. The token itself is not stored."""

    token_digest: str = field(name="digest")
    sequence_id: str = field(name="sequence_id")
    effect: ButtonEffect = field(name="effect")
    expires_at: float = field(name="expires_at")


class ButtonStore:
    """Issues, looks up and revokes buttons."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._buttons = RecordTable(database, "phone_button", Button, "")

    def issue_token(self, sequence_id: str, effect: ButtonEffect) -> str:
        token = secrets.token_urlsafe(TOKEN_ENTROPY_BYTES)
        button = Button(_hash_token(token), sequence_id, effect, time.time() + BUTTON_LIFETIME_SECONDS)
        self._buttons.put(button.token_digest, button)
        return token

    def find_button(self, token: str, pressed_at: float) -> Button | None:
        """Return the button of `token` if it was valid at `pressed_at`, which may be during a suspend."""
        button = self._buttons.get(_hash_token(token))
        return button if button and pressed_at <= button.expires_at else None

    def list_buttons(self) -> list[Button]:
        return self._buttons.get_all()

    def revoke_buttons(self, buttons: list[Button]) -> None:
        with self._database.transaction():
            for button in buttons:
                self._buttons.delete(button.token_digest)

    def revoke_notification(self, sequence_id: str) -> None:
        """Revoke every button of one notification."""
        self.revoke_buttons([button for button in self.list_buttons() if button.sequence_id == sequence_id])


def _hash_token(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()
