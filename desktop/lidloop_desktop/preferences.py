"""The app's own persistent state."""

import json
from typing import Any

from PySide6.QtCore import QByteArray, QSettings

from lidloop.host import paths


class Preferences:
    """Typed access to desktop.ini in the data directory. Its keys are a stored format and must not change."""

    def __init__(self) -> None:
        self._settings = QSettings(
            str(paths.get_data_directory() / "desktop.ini"), QSettings.Format.IniFormat
        )

    def get_appearance(self) -> str:
        return str(self._settings.value("appearance", "system"))

    def set_appearance(self, appearance: str) -> None:
        self._settings.setValue("appearance", appearance)

    def was_welcome_shown(self) -> bool:
        return bool(self._settings.value("welcomed"))

    def set_welcome_shown(self) -> None:
        self._settings.setValue("welcomed", True)

    def get_goal_draft(self) -> dict[str, Any]:
        """Return the unsubmitted content of the New goal form, as a goal file table."""
        return dict(json.loads(str(self._settings.value("draft", "{}"))))

    def set_goal_draft(self, table: dict[str, Any]) -> None:
        self._settings.setValue("draft", json.dumps(table, default=str))

    def get_last_seen_at(self) -> float:
        """Return the end time of the newest goal that the active main window has shown."""
        return float(str(self._settings.value("seen", 0)))

    def set_last_seen_at(self, timestamp: float) -> None:
        self._settings.setValue("seen", timestamp)

    def get_window_geometry(self) -> QByteArray | None:
        geometry = self._settings.value("window")
        return geometry if isinstance(geometry, QByteArray) else None

    def set_window_geometry(self, geometry: QByteArray) -> None:
        self._settings.setValue("window", geometry)

    def clear(self) -> None:
        self._settings.clear()
