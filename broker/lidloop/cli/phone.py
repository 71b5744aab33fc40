"""`connect ntfy`: connects a phone, and prints the QR code to subscribe."""

import sys

import segno

from lidloop.cli.arguments import call_broker
from lidloop.cli.output import print_json, print_lines
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.phone import PHONE_DISCLOSURE, ConnectPhone, DisconnectPhone


def connect_ntfy(server_url: str | None, *, remove: bool, dry_run: bool, as_json: bool) -> None:
    if dry_run:
        print_lines(PHONE_DISCLOSURE, "Nothing was changed.", to_stderr=as_json)
        return
    status = call_broker(DisconnectPhone() if remove else ConnectPhone(server_url, get_client_environment()))
    if as_json:
        print_json(status)
    elif status.subscribe_url is None:
        print_lines("Removed. Nothing is sent to the phone, and its buttons no longer work.")
    else:
        print_lines(
            "Connected, and a test notification was sent. Subscribe to this topic in the ntfy app:", ""
        )
        if sys.stdout.isatty():
            segno.make(status.subscribe_url, micro=False).terminal(compact=True)
        print_lines(
            f"  {status.subscribe_url}",
            "",
            f"{PHONE_DISCLOSURE} Keep the topic secret.",
            "To undo: lidloop connect ntfy --remove",
        )
