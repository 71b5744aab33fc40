"""Colors and fonts of the light and dark themes."""

from string import Template
from typing import Literal

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QGuiApplication, QPalette
from PySide6.QtWidgets import QApplication

from lidloop_resources import RESOURCE_DIRECTORY

type Tone = Literal["muted", "accent", "success", "warning", "error"]

ICON_DIRECTORY = RESOURCE_DIRECTORY / "icons"
MIN_FONT_POINTS = 10  # Qt's default is too small where the desktop environment sets no size.

_COLORS = {  # (light, dark)
    "window": ("#f8f8fa", "#1b1c20"),
    "sidebar": ("#efeff3", "#151619"),
    "surface": ("#ffffff", "#24252b"),
    "code": ("#f5f5f8", "#1c1d22"),
    "hover": ("#f1f1f5", "#2e3037"),
    "selection": ("#dfe2f8", "#30345a"),
    "divider": ("#e1e2e8", "#32343c"),
    "border": ("#cbcdd6", "#464953"),
    "text": ("#1c1e24", "#e9eaee"),
    "muted": ("#5f6470", "#a0a4b0"),
    "placeholder": ("#8a8f9b", "#787d8a"),
    "primary": ("#4a55d6", "#5661e0"),
    "primary_hover": ("#3d47c2", "#636ee8"),
    "accent": ("#4450cf", "#98a1ff"),
    "success": ("#17753f", "#5fcf8f"),
    "warning": ("#9a5b00", "#f0b24d"),
    "error": ("#c22f35", "#ff8a8a"),
}
_SERIES_COLORS = (
    ("#4a55d6", "#98a1ff"), ("#0e8a84", "#4fd1c5"), ("#c0569a", "#f093cb"), ("#b26b00", "#f0b24d"),
    ("#4f8a1f", "#9ad468"), ("#2a80c4", "#72bdf5"), ("#8a52cc", "#c4a0f5"),
)  # fmt: skip
_INDICATOR_COLORS: dict[Tone, str] = {
    "muted": "#8a8f9b",
    "accent": "#5f6af0",
    "success": "#27ae60",
    "warning": "#f2a114",
    "error": "#e5484d",
}
_PALETTE_ROLES = {
    "Window": "window", "WindowText": "text", "Base": "surface", "AlternateBase": "code", "Text": "text",
    "Button": "surface", "ButtonText": "text", "Highlight": "primary", "Link": "accent",
    "PlaceholderText": "placeholder", "ToolTipBase": "surface", "ToolTipText": "text",
}  # fmt: skip


def apply_theme(appearance: str) -> None:
    """Set the palette, font and style sheet. `appearance` is "light", "dark" or "system"."""
    app = QApplication.instance()
    assert isinstance(app, QApplication)
    is_system_dark = app.styleHints().colorScheme() == Qt.ColorScheme.Dark
    is_dark = {"light": False, "dark": True}.get(appearance, is_system_dark)
    variables = {name: variants[is_dark] for name, variants in _COLORS.items()}
    palette = QPalette(QColor(variables["surface"]), QColor(variables["window"]))
    for role, name in _PALETTE_ROLES.items():
        palette.setColor(QPalette.ColorRole[role], QColor(variables[name]))
    palette.setColor(QPalette.ColorRole.HighlightedText, QColor("white"))
    app.setPalette(palette)
    variables |= {
        f"{tone}_tint": get_tint(tone).name(QColor.NameFormat.HexArgb) for tone in _INDICATOR_COLORS
    }
    variables["warning_indicator"] = _INDICATOR_COLORS["warning"]
    font = app.font()
    font.setPointSizeF(font_size := max(font.pointSizeF(), MIN_FONT_POINTS))
    app.setFont(font)
    template = Template((RESOURCE_DIRECTORY / "theme.qss").read_text(encoding="utf-8"))
    app.setStyleSheet(
        template.substitute(
            variables, icon_directory=ICON_DIRECTORY, title_size=font_size * 1.5, small_size=font_size * 0.9
        )
    )


def get_color(name: str) -> QColor:
    return QColor(_COLORS[name][_is_dark()])


def get_indicator_color(tone: Tone) -> QColor:
    """Return the color for dots and bars, which need less contrast than text."""
    return QColor(_INDICATOR_COLORS[tone])


def get_tint(tone: Tone) -> QColor:
    """Return a translucent background color."""
    color = get_indicator_color(tone)
    color.setAlpha(40 if _is_dark() else 34)
    return color


def get_series_color(index: int) -> QColor:
    """Return the color of the data series at `index`. The colors repeat."""
    return QColor(_SERIES_COLORS[index % len(_SERIES_COLORS)][_is_dark()])


def get_font(scale: float = 1, *, bold: bool = False, monospace: bool = False) -> QFont:
    base_font = QGuiApplication.font()
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont) if monospace else QFont(base_font)
    font.setPointSizeF(base_font.pointSizeF() * scale * (0.93 if monospace else 1))
    font.setWeight(QFont.Weight.DemiBold if bold else QFont.Weight.Normal)
    return font


def _is_dark() -> bool:
    return QGuiApplication.palette().window().color().lightness() < 128
