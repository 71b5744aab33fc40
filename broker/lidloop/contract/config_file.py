"""The broker's access to config.toml."""

from dataclasses import dataclass
from pathlib import Path

from lidloop.contract.config import Config, add_permanent_grant, load_config
from lidloop.contract.types import Action
from lidloop.errors import LidloopError


@dataclass(frozen=True)
class ConfigFile:
    """The config file at `path`. Each load reads it again, so an edit needs no restart of the broker."""

    path: Path

    def load(self) -> Config:
        return load_config(self.path)

    def load_or_default(self) -> Config:
        """Return the defaults, which grant nothing, while the file is invalid."""
        try:
            return self.load()
        except LidloopError:
            return Config()

    def add_grant(self, action: Action) -> None:
        add_permanent_grant(self.path, action)
