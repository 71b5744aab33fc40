"""Package data: built-in roles, prompts, icons and the demo project."""

import tomllib
from functools import cache
from pathlib import Path

RESOURCE_DIRECTORY = Path(__file__).parent


def render_prompt(key: str, /, **values: object) -> str:
    """Format the prompt template `key` with `values`. "gate.rejected" is `rejected` in prompts/gate.toml."""
    topic, name = key.split(".")
    return _load_templates(topic)[name].strip().format(**values)


@cache
def _load_templates(topic: str) -> dict[str, str]:
    return tomllib.loads((RESOURCE_DIRECTORY / "prompts" / f"{topic}.toml").read_text(encoding="utf-8"))
