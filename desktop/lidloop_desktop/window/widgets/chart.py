"""A line chart over time, with a limit line. System sleep is removed from the time axis and marked."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from lidloop_desktop import formatting
from lidloop_desktop.ui import theme

type Series = list[tuple[float, float]]
"""(timestamp, value) pairs in chronological order."""

Align = Qt.AlignmentFlag
MAX_LEGEND_ENTRIES = 7


class SleepInterval(NamedTuple):
    """A period of system sleep that lasted `seconds` and ended at the timestamp `ended_at`."""

    ended_at: float
    seconds: float


class TimeSeriesChart(QWidget):
    """Plots named series against a limit. `format_value` formats the labels of the vertical axis."""

    def __init__(self, name: str, limit_name: str, format_value: Callable[[float], str]) -> None:
        super().__init__()
        self._limit_name, self._format_value = limit_name, format_value
        self._series_by_name: dict[str, Series] = {}
        self._limit = 1.0
        self._sleep_intervals: list[SleepInterval] = []
        self._cumulative_sleep_seconds = [0.0]
        self.setAccessibleName(name)
        self.setMinimumSize(200, 190)

    def set_data(
        self, series_by_name: dict[str, Series], limit: float, sleep_intervals: list[SleepInterval]
    ) -> None:
        """Replace the data. A series with an empty name is filled and has no legend entry."""
        self._series_by_name, self._limit, self._sleep_intervals = series_by_name, limit, sleep_intervals
        self._cumulative_sleep_seconds = [0, *accumulate(interval.seconds for interval in sleep_intervals)]
        self.update()

    def get_awake_time(self, timestamp: float) -> float:
        """Return `timestamp` minus the duration of all sleep before it."""
        interval_count = bisect_right(
            self._sleep_intervals, timestamp, key=lambda interval: interval.ended_at
        )
        return timestamp - self._cumulative_sleep_seconds[interval_count]

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setFont(theme.get_font(0.85))
            if self._series_by_name:
                self._draw_chart(painter)
            else:
                _draw_label(painter, QRectF(self.rect()), "No request has been made yet.", Align.AlignHCenter)

    def _draw_chart(self, painter: QPainter) -> None:
        samples = [sample for series in self._series_by_name.values() for sample in series]
        wake_times = [interval.ended_at for interval in self._sleep_intervals]
        timestamps = [timestamp for timestamp, _ in samples] + wake_times
        start_time, end_time, max_value = min(timestamps), max(timestamps), max(value for _, value in samples)
        # A series far below the limit would look flat, so the axis then ends below the limit.
        axis_max = (
            max(self._limit, max_value)
            if max_value > self._limit / 5
            else _round_up_axis(max_value or self._limit)
        )
        metrics = painter.fontMetrics()
        line_height = metrics.height()
        tick_labels = {value: self._format_value(value) for value in (0, axis_max / 2, axis_max)}
        left_margin = max(map(metrics.horizontalAdvance, tick_labels.values())) + 10
        plot_rect = QRectF(self.rect()).adjusted(left_margin, line_height * 1.7, -6, -line_height * 1.5)
        awake_start = self.get_awake_time(start_time)
        awake_seconds = max(self.get_awake_time(end_time) - awake_start, 0.001)

        def map_to_point(timestamp: float, value: float) -> QPointF:
            x_fraction = min(max((self.get_awake_time(timestamp) - awake_start) / awake_seconds, 0), 1)
            x = plot_rect.left() + x_fraction * plot_rect.width()
            return QPointF(x, plot_rect.bottom() - value / axis_max * plot_rect.height())

        for value, label in tick_labels.items():
            y = map_to_point(start_time, value).y()
            painter.setPen(theme.get_color("divider"))
            painter.drawLine(QPointF(plot_rect.left(), y), QPointF(plot_rect.right(), y))
            _draw_label(
                painter,
                QRectF(0, y - line_height, plot_rect.left() - 8, 2 * line_height),
                label,
                Align.AlignRight,
            )
        time_axis_rect = QRectF(plot_rect.left(), plot_rect.bottom() + 4, plot_rect.width(), line_height)
        for timestamp, alignment in ((start_time, Align.AlignLeft), (end_time, Align.AlignRight)):
            _draw_label(
                painter,
                time_axis_rect,
                formatting.format_timestamp(timestamp, awake_seconds < 600),
                alignment,
            )
        if axis_max >= self._limit:
            painter.setPen(QPen(theme.get_indicator_color("warning"), 1, Qt.PenStyle.DashLine))
            painter.drawLine(map_to_point(start_time, self._limit), map_to_point(end_time, self._limit))
        self._draw_sleep_markers(
            painter, plot_rect, [map_to_point(timestamp, 0).x() for timestamp in wake_times]
        )
        for index, (name, series) in enumerate(self._series_by_name.items()):
            points = [map_to_point(*sample) for sample in series]
            _draw_series(painter, points, theme.get_series_color(index), None if name else plot_rect.bottom())
        self._draw_legend(painter, QRectF(plot_rect.left(), 0, plot_rect.width(), line_height))

    def _draw_legend(self, painter: QPainter, rect: QRectF) -> None:
        metrics = painter.fontMetrics()
        limit_label = f"{self._limit_name} {self._format_value(self._limit)}"
        _draw_label(painter, rect, limit_label, Align.AlignRight)
        rect.setRight(rect.right() - metrics.horizontalAdvance(limit_label) - metrics.height())
        for index, name in enumerate(list(self._series_by_name)[:MAX_LEGEND_ENTRIES]):
            if name and (width := metrics.horizontalAdvance(name)) < rect.width():
                _draw_label(painter, rect, name, Align.AlignLeft, theme.get_series_color(index))
                rect.setLeft(rect.left() + width + metrics.height() * 0.7)

    def _draw_sleep_markers(self, painter: QPainter, plot_rect: QRectF, x_positions: list[float]) -> None:
        min_label_x = plot_rect.left()
        for interval, x in zip(self._sleep_intervals, x_positions, strict=True):
            painter.fillRect(
                QRectF(x - 3, plot_rect.top(), 6, plot_rect.height()), theme.get_color("divider")
            )
            label = f"slept {formatting.format_rounded_duration(interval.seconds)}"
            width = painter.fontMetrics().horizontalAdvance(label)
            label_x = x + 7 if x + 7 + width < plot_rect.right() else x - 7 - width
            if label_x >= min_label_x:
                _draw_label(
                    painter, QRectF(label_x, plot_rect.top() + 2, width + 2, 20), label, Align.AlignLeft
                )
                min_label_x = label_x + width


def _round_up_axis(value: float) -> float:
    """Round `value` up to 2, 4, 6, 8 or 10 times a power of ten."""
    magnitude: float = 10 ** math.floor(math.log10(value))
    return next(factor * magnitude for factor in (2, 4, 6, 8, 10) if factor * magnitude >= value)


def _draw_series(painter: QPainter, points: list[QPointF], color: QColor, fill_to_y: float | None) -> None:
    if fill_to_y is not None:
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(theme.get_tint("accent"))
        painter.drawPolygon([*points, QPointF(points[-1].x(), fill_to_y), QPointF(points[0].x(), fill_to_y)])
    painter.setPen(QPen(color, 1.8, j=Qt.PenJoinStyle.RoundJoin))
    painter.drawPolyline(points)
    painter.setBrush(color)
    painter.drawEllipse(points[-1], 1.8, 1.8)


def _draw_label(
    painter: QPainter, rect: QRectF, text: str, alignment: Align, color: QColor | None = None
) -> None:
    painter.setPen(color or theme.get_color("muted"))
    painter.drawText(rect, alignment | Align.AlignVCenter, text)
