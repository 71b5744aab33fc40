"""Messaging from a shell: peers, send, inbox, mute and unmute."""

import math

import click
import msgspec

from lidloop.cli.arguments import call_broker, read_text
from lidloop.cli.output import (
    format_hanging_indent,
    format_table,
    json_option,
    print_json,
    print_lines,
    write_json,
)
from lidloop.host import paths
from lidloop.protocol.client import Client
from lidloop.protocol.control import MutePeer
from lidloop.protocol.peer import generate_message_key
from lidloop.protocol.peers import Leave, Peers, Receive, Send
from lidloop.protocol.records import Message

name_option = click.option("--as", "name", required=True, metavar="NAME", help="Your name as a peer.")


@click.command("peers")
@json_option
def list_peers(as_json: bool) -> None:
    """List the sessions that can receive messages."""
    with Client(paths.peers_endpoint()) as client:
        peer_list = client.call(Peers())
    if as_json:
        print_json(peer_list)
    elif peer_list:
        rows = [(peer.name, peer.state, str(peer.unread), peer.about) for peer in peer_list]
        print_lines(*format_table([("NAME", "STATE", "UNREAD", "ABOUT"), *rows]))
    else:
        print_lines("No peers. `lidloop inbox --as NAME` registers one.")


@click.command("send")
@click.argument("to")
@click.argument("text")
@name_option
@json_option
def send_message(to: str, text: str, name: str, as_json: bool) -> None:
    """Send a message to a peer, or to GOAL/coordinator.

    TEXT `-` reads standard input. A message that bounces exits 1.
    """
    request = Send(name, to, read_text(text), generate_message_key())
    with Client(paths.peers_endpoint()) as client:
        receipt = client.call(request)
    if as_json:
        print_json(receipt)
    else:
        print_lines(f"Message {receipt.id} to {to} is {receipt.state}.")


@click.command("inbox")
@name_option
@click.option(
    "--wait", type=click.FloatRange(min=0), default=0, metavar="SECONDS", help="Wait this long for a message."
)
@json_option
def print_inbox(name: str, wait: float, as_json: bool) -> None:
    """Print your unread messages, and acknowledge them.

    The first use registers the name, so that other peers can send to it.
    """
    last_printed_id = 0
    with Client(paths.peers_endpoint()) as client:
        # The next request acknowledges a page, so a message that could not be printed stays unread.
        page = client.call(Receive(name, wait=wait if math.isfinite(wait) else None))
        while page:
            if as_json:
                items = b",".join(msgspec.json.encode(_convert_to_json(message)) for message in page)
                write_json((b"," if last_printed_id else b"[") + items)
            else:
                print_lines(
                    *(format_hanging_indent(f"{message.sender}: ", message.text, "  ") for message in page)
                )
            last_printed_id = page[-1].id
            page = client.call(Receive(name, last_printed_id))
        if as_json:
            write_json(b"]\n" if last_printed_id else b"[]\n")
        client.call(Leave(name, last_printed_id))


def _convert_to_json(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "from": message.sender,
        "to": message.to,
        "text": message.text,
        "at": message.at,
    }


@click.command("mute")
@click.argument("name")
def mute_peer(name: str) -> None:
    """Reject an external peer's messages."""
    call_broker(MutePeer(name))
    print_lines(f"{name} is muted.")


@click.command("unmute")
@click.argument("name")
def unmute_peer(name: str) -> None:
    """Accept a muted peer's messages again."""
    call_broker(MutePeer(name, muted=False))
    print_lines(f"{name} is no longer muted.")
