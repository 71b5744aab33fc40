"""The reference pages are complete."""

import re
from collections.abc import Mapping
from pathlib import Path

import click

from lidloop.cli.app import MODULES, app
from lidloop.contract.config import Config, load_config
from lidloop.contract.goalfile import GOAL_SCHEMA

DOCS = Path(__file__).parents[2] / "docs"


def test_manual_lists_every_command():
    manual = (DOCS / "commands.md").read_text(encoding="utf-8")
    commands = [app.get_command(click.Context(app), name) for name in MODULES]
    names = [command.name for command in commands if not command.hidden]
    assert [name for name in names if not re.search(rf"(`|lidloop ){name}\b", manual)] == []


def test_manual_lists_every_key_with_its_default(tmp_path):
    manual = (DOCS / "contract.md").read_text(encoding="utf-8")
    tables = {table: keys for table, keys in GOAL_SCHEMA.items() if isinstance(keys, Mapping)}
    keys = {f"{table}.{key}" for table in tables for key in tables[table]}
    assert [name for name in keys if f"`{name}`" not in manual] == []
    defaults = re.findall(r"^\| `([\w.]+)` \| `(.+?)` \|", manual, re.MULTILINE)
    lines = [f"{key} = {value}" for key, value in defaults if key != "folder"]
    (tmp_path / "config.toml").write_text("\n".join(lines))
    assert len(lines) > 20
    assert load_config(tmp_path / "config.toml") == Config()
