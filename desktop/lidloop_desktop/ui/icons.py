"""Icons, rendered from SVG at each size so that they are sharp at any DPI."""

import sys
from collections.abc import Callable

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPixmap
from PySide6.QtSvg import QSvgRenderer

from lidloop_desktop.ui import theme

APP_ICON_PATH = theme.ICON_DIRECTORY / "lidloop.svg"
VIEW_BOX = QRectF(0, 0, 24, 24)
_BADGE_RECT = QRectF(10, 0, 14, 14)


def draw_svg(painter: QPainter, name: str, color: QColor, rect: QRectF = VIEW_BOX) -> None:
    svg = (theme.ICON_DIRECTORY / f"{name}.svg").read_bytes()
    QSvgRenderer(svg.replace(b"currentColor", color.name().encode())).render(painter, rect)


def load_icon(name: str) -> QIcon:
    return QIcon(str(theme.ICON_DIRECTORY / f"{name}.svg"))


def create_glyph_icon(name: str, color: QColor) -> QIcon:
    return _render_icon(lambda painter: draw_svg(painter, name, color), (16, 32, 48))


def create_dot_icon(tone: theme.Tone) -> QIcon:
    def paint_dot(painter: QPainter) -> None:
        painter.setBrush(theme.get_indicator_color(tone))
        painter.drawEllipse(QRectF(6, 6, 12, 12))

    return _render_icon(paint_dot, (16, 32))


def create_app_icon() -> QIcon:
    return QIcon(str(APP_ICON_PATH))


def create_tray_icon(
    is_working: bool, badge_count: int, is_template: bool = sys.platform == "darwin"
) -> QIcon:
    """Render the tray icon, with a badge if `badge_count` is not 0.

    macOS recolors a template image to match its menu bar. Other panels do not report their color, so
    the glyph is drawn on an opaque tile.
    """
    glyph_name = "working" if is_working else "idle"

    def paint_icon(painter: QPainter) -> None:
        if is_template:
            draw_svg(painter, glyph_name, QColor("black"))
        else:
            painter.setBrush(QColor("#4f5ae0" if is_working else "#6d7280"))
            painter.drawRoundedRect(VIEW_BOX, 5.5, 5.5)
            draw_svg(painter, glyph_name, QColor("white"), VIEW_BOX.adjusted(3, 3, -3, -3))
        if badge_count:
            _draw_badge(painter, badge_count, is_template)

    icon = _render_icon(paint_icon, (16, 22, 24, 32, 44, 48, 64))
    icon.setIsMask(is_template)
    return icon


def _draw_badge(painter: QPainter, badge_count: int, is_template: bool) -> None:
    modes = QPainter.CompositionMode
    painter.setBrush(QColor("#ffb224"))
    painter.setCompositionMode(modes.CompositionMode_Clear)
    painter.drawEllipse(_BADGE_RECT.adjusted(-1, -1, 1, 1))
    painter.setCompositionMode(modes.CompositionMode_SourceOver)
    painter.drawEllipse(_BADGE_RECT)
    if is_template:  # Only the alpha channel is displayed, so the number must be transparent.
        painter.setCompositionMode(modes.CompositionMode_DestinationOut)
    font = theme.get_font(bold=True)
    font.setPixelSize(11 if badge_count < 10 else 8)
    painter.setFont(font)
    painter.setPen(QColor("black"))
    painter.drawText(
        _BADGE_RECT, Qt.AlignmentFlag.AlignCenter, str(badge_count) if badge_count < 10 else "9+"
    )


def _render_icon(paint: Callable[[QPainter], None], sizes: tuple[int, ...]) -> QIcon:
    icon = QIcon()
    for size in sizes:
        pixmap = QPixmap(size, size)
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.scale(size / VIEW_BOX.width(), size / VIEW_BOX.height())
            paint(painter)
        icon.addPixmap(pixmap)
    return icon
