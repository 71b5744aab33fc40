"""Loads an event log or a transcript in pages from its end, so that opening it takes constant time."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from PySide6.QtCore import QObject

from lidloop.protocol.control import EventPage, GetEvents, GetTranscript
from lidloop.protocol.records import Event, Turn
from lidloop_desktop.broker_client import BrokerClient, LiveQuery

MAX_FOLLOWED_PAGES = 10


class Pager[T: (Event, Turn)](QObject):
    """Passes pages of `request` to `on_older` and `on_newer`. Deleting the pager discards pending replies."""

    def __init__(
        self,
        broker: BrokerClient,
        owner: QObject,
        request: GetEvents | GetTranscript,
        on_older: Callable[[list[T]], object],
        on_newer: Callable[[list[T]], object],
    ) -> None:
        super().__init__(owner)
        self._broker, self._request = broker, request
        self._on_older: Callable[[list[T]], object] = on_older
        self._on_newer: Callable[[list[T]], object] = on_newer
        self._first_seq = self._last_seq = self._followed_count = 0
        self._can_load_older = False
        # The broker also limits a page by size, so a short page does not prove that the start was reached.
        self._missing_count = request.limit
        self._newer_query = LiveQuery[Any](broker, self, self._build_newer_request, self._handle_newer_page)
        self._older_query = LiveQuery[Any](broker, self, self._build_older_request, self._handle_older_page)
        self.load_newer()

    @property
    def is_over_limit(self) -> bool:
        """Whether more than `MAX_FOLLOWED_PAGES` were appended, so the view should reload to free memory."""
        return self._followed_count > MAX_FOLLOWED_PAGES * self._request.limit

    def load_newer(self) -> None:
        self._newer_query.refresh()

    def load_older(self) -> None:
        if self._can_load_older:
            self._can_load_older, self._missing_count = False, self._request.limit
            self._older_query.refresh()

    def _build_newer_request(self) -> GetEvents | GetTranscript:
        return replace(self._request, after=self._last_seq, last=not self._first_seq)

    def _build_older_request(self) -> GetEvents | GetTranscript:
        return replace(self._request, before=self._first_seq, last=True)

    def _handle_newer_page(self, page: EventPage | list[Turn]) -> None:
        items, is_first_page = _get_items(page), not self._first_seq
        if items:
            self._first_seq, self._last_seq = self._first_seq or items[0].seq, items[-1].seq
        self._followed_count += len(items)
        may_have_newer = True
        if isinstance(page, EventPage):  # Skip the events that the broker has already searched.
            self._last_seq = max(self._last_seq, page.seq)
            may_have_newer = self._last_seq < self._broker.overview.seq
        self._on_newer(items)
        if is_first_page:
            self._complete_page(len(items))
        elif items and may_have_newer:
            self.load_newer()

    def _handle_older_page(self, page: EventPage | list[Turn]) -> None:
        if items := _get_items(page):
            self._first_seq = items[0].seq
            self._on_older(items)
        self._complete_page(len(items))

    def _complete_page(self, received_count: int) -> None:
        """Load older items until `request.limit` of them have arrived or a page is empty."""
        self._missing_count -= received_count
        self._can_load_older = received_count > 0 and self._missing_count <= 0
        if received_count and not self._can_load_older:
            self._older_query.refresh()


def _get_items(page: EventPage | list[Turn]) -> list[Any]:
    return page.events if isinstance(page, EventPage) else page
