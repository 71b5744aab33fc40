"""The change of a goal's lead from its solo session to a coordinator."""

from msgspec.structs import replace

from lidloop.contract.types import SessionKind
from lidloop.goal import lifecycle
from lidloop.goal.store import GoalStore
from lidloop_resources import render_prompt


def transfer_lead(store: GoalStore, *, has_changes: bool) -> None:
    """End the solo session, and forward its unread messages to the coordinator that replaces it."""
    solo_address = store.get_address(SessionKind.SOLO)
    with store.database.transaction():
        store.save_settings(replace(store.settings, is_delegated=True))
        lead_name = store.settings.lead_name
        text = render_prompt("team.delegated_with_changes" if has_changes else "team.delegated")
        store.send_broker_message(lead_name, text)
        for message in list(store.messages.get_unread(solo_address)):
            store.messages.acknowledge(solo_address, message.id)
            store.messages.enqueue_message(message.sender, store.get_address(lead_name), message.text)
        lifecycle.end_session(store, SessionKind.SOLO)
