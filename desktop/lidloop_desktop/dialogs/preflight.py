"""The progress of a preflight and the offer of the grants that it lacks, for the dialogs that start one."""

from collections.abc import Callable

from lidloop.contract.types import Permissions
from lidloop.protocol import control
from lidloop.protocol.enums import EventKind
from lidloop.protocol.preflight import PreflightFailure, SuggestedGrant
from lidloop_desktop.broker_client import BrokerClient, LiveQuery
from lidloop_desktop.dialogs.fields import FormBinding, ListField
from lidloop_desktop.ui.layouts import Column, Panel, Row
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, TextViewer
from lidloop_desktop.ui.widgets import Button, ProgressBar

_ACCESS_VERBS = {"network": "Reach", "read": "Read", "secrets": "Use the secret"}


class ProgressPanel(Panel):
    """A line of progress that is hidden while it is empty. It can follow a goal's preflight events."""

    def __init__(self, broker: BrokerClient) -> None:
        label = ElidedLabel("", "muted")
        super().__init__(Column(label, ProgressBar(indeterminate=True), spacing=4))
        self._broker, self._label = broker, label
        self._goal_id, self._after_seq = "", 0
        self._query = LiveQuery(broker, self, self._build_request, self._show_events)
        broker.changed.connect(self._refresh_events)
        self.hide()

    def show_text(self, text: str, goal_id: str = "") -> None:
        """Show `text`, until the preflight of `goal_id` logs an event."""
        self._goal_id, self._after_seq = goal_id, max(self._broker.overview.seq, 0)
        self._label.set_text(text)
        self.setVisible(bool(text))
        self._broker.set_watching(self, bool(text))

    def _refresh_events(self) -> None:
        if self._goal_id:
            self._query.refresh()

    def _build_request(self) -> control.GetEvents:
        return control.GetEvents(after=self._after_seq, kinds=[EventKind.PREFLIGHT])

    def _show_events(self, page: control.EventPage) -> None:
        for event in page.events:
            if event.goal == self._goal_id:
                self._label.set_text(event.text)


class GrantOfferPanel(Panel):
    """Shows a preflight's failing lines, and offers to add its grants to the form that `binding` binds.

    `submit` then sends the form again. Its argument is whether to ignore the sandbox's denials.
    """

    def __init__(
        self,
        binding: FormBinding,
        verb: str,
        submit: Callable[[bool], object],
        get_defaults: Callable[[], Permissions] = Permissions,
    ) -> None:
        super().__init__(layout := Column(spacing=6))
        self._binding, self._submit, self._get_defaults = binding, submit, get_defaults
        self._grants: list[SuggestedGrant] = []
        self._summary_label = PlainLabel("", "error")
        self._output_viewer = TextViewer("", (1, 7), monospace=True)
        self._output_viewer.setAccessibleName("The failing lines")
        self._grants_viewer = TextViewer("", (1, 6))
        self._grants_viewer.setAccessibleName("The grants that it needs")
        self._ignore_button = Button(f"{verb.capitalize()} without it", lambda: submit(True))
        grant_button = Button(f"Grant and {verb}", self._add_grants, "primary")
        heading = PlainLabel("It needs permission to", "heading")
        for widget in (self._summary_label, self._output_viewer, heading, self._grants_viewer):
            layout.addWidget(widget)
        layout.addLayout(Row(None, self._ignore_button, grant_button))
        self.hide()

    def show_failure(self, failure: PreflightFailure) -> None:
        self._grants = failure.grants
        self._summary_label.set_text(failure.summary)
        self._output_viewer.set_text("\n".join(map(str, failure.commands)))
        self._grants_viewer.set_text(
            "\n".join(f"{_ACCESS_VERBS[grant.key]} {grant.value}. {grant.reason}" for grant in failure.grants)
        )
        self._ignore_button.setVisible(failure.can_ignore)
        self.show()

    def _add_grants(self) -> None:
        for grant in self._grants:
            field = self._binding.fields_by_key[f"permissions.{grant.key}"]
            assert isinstance(field, ListField)
            # A blank field stands for its default entries, which the grant must not replace.
            defaults = [] if field.get_value() else getattr(self._get_defaults(), grant.key)
            field.add_entries([*defaults, grant.value])
        self._submit(False)
