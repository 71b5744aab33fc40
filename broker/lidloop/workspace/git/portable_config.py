"""The part of the user's git configuration that sandboxes get. It has no credential and names no program."""

import os
import re
from collections.abc import Iterable

from lidloop.workspace.git.fast_import import Identity
from lidloop.workspace.git.user_git import UserGit

PORTABLE_KEY_PATTERN = re.compile(
    r"init\.defaultbranch|core\.(autocrlf|eol|quotepath|abbrev)|protocol\.file\.allow|pull\.(rebase|ff)"
    r"|push\.(default|autosetupremote)|merge\.(ff|conflictstyle)|diff\.(noprefix|renames|algorithm)"
    r"|safe\.directory|color\.ui|remote\..+\.(url|fetch)|branch\..+\.(remote|merge)|submodule\.(.+\.)?(url|active)"
)


async def read_portable_config(git: UserGit, *scopes: str) -> bytes:
    """Return a configuration file with the portable entries of `scopes`, such as "global"."""
    fields = await git.read_list("config", "--list", "--show-scope", "-z")
    rows = (
        entry.partition("\n")
        for scope, entry in zip(fields[::2], fields[1::2], strict=True)
        if scope in scopes
    )
    return _format_entries(
        (key, _remove_url_credentials(value) if separator else "true")
        for key, separator, value in rows
        if PORTABLE_KEY_PATTERN.fullmatch(key)
    )


def format_identity_config(identity: Identity) -> bytes:
    name, _, email = os.fsdecode(identity.name_and_email).removesuffix(">").rpartition(" <")
    return _format_entries([("user.name", name), ("user.email", email)])


def _remove_url_credentials(value: str) -> str:
    return re.sub(r"(?<=://)(?!git@)[^/]*@|\?.*", "", value) if "://" in value else value


def _format_entries(entries: Iterable[tuple[str, str]]) -> bytes:
    lines = []
    for key, value in entries:
        section, _, remainder = key.partition(".")
        subsection, _, name = remainder.rpartition(".")
        header = f"{section} {_quote(subsection)}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quote(value)}\n")
    return os.fsencode("".join(lines))


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
