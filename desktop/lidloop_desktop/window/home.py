"""The Home page: pending decisions, goals in progress, and goals that ended while the user was away."""

from functools import partial

from PySide6.QtWidgets import QWidget

from lidloop.contract.amounts import format_cost
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.meters import get_budget_meters
from lidloop.protocol.records import ENDED_STATES, Goal
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.checkpoint import CheckpointCard
from lidloop_desktop.ui.layouts import Card, Column, Panel, Row, ScrollArea, WidgetList
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, StatusBadge
from lidloop_desktop.ui.widgets import Button

MAX_CARDS = 20  # of checkpoints, and of missed goals
MAX_RECENT_GOALS = 5

type _CardKey = tuple[str, GoalState, StateReason | None]


class HomePage(QWidget):
    """Summarizes all goals. The main window updates `missed_goal_ids`, the goals that ended unseen."""

    def __init__(self, actions: AppActions, missed_goal_ids: set[str]) -> None:
        super().__init__()
        self._broker, self._missed_goal_ids = actions.broker, missed_goal_ids
        self._title_label, self._summary_label = PlainLabel("Home", "title"), PlainLabel("", "muted")
        self._pending_heading, self._open_heading, self._ended_heading = (
            PlainLabel("", "heading") for _ in range(3)
        )
        self._checkpoint_cards = WidgetList(partial(CheckpointCard, actions))
        self._paused_cards, self._open_cards, self._ended_cards = (GoalCardList(actions) for _ in range(3))
        self._empty_card = Card(
            PlainLabel(formatting.PRODUCT_DESCRIPTION, "muted"),
            Row(
                Button("New goal…", actions.open_new_goal, "primary"),
                Button("Try the demo", actions.start_demo),
                None,
            ),
            title="No goal is running",
        )
        content = ScrollArea(
            Column(self._title_label, self._summary_label, spacing=4),
            self._pending_heading,
            self._checkpoint_cards,
            self._paused_cards,
            self._open_heading,
            self._open_cards,
            self._ended_heading,
            self._ended_cards,
            self._empty_card,
            margin=24,
        )
        self.setLayout(Column(content))

    def refresh(self) -> None:
        overview = self._broker.overview
        paused_goals = [goal for goal in overview.goals if formatting.needs_user(goal)]
        open_goals = [
            goal
            for goal in overview.goals
            if goal.state not in ENDED_STATES and not formatting.needs_user(goal)
        ]
        ended_goals = formatting.get_ended_goals(overview)
        missed_goals = [goal for goal in ended_goals if goal.id in self._missed_goal_ids]
        pending_count = formatting.count_pending_decisions(overview)
        self._title_label.set_text("While you were away" if missed_goals else "Home")
        self._summary_label.set_text(
            "" if self._broker.connection_error else _format_summary(missed_goals, pending_count)
        )
        self._empty_card.setVisible(not (pending_count or open_goals) and overview.seq >= 0)
        self._pending_heading.set_text("Needs you" if pending_count else "")
        self._checkpoint_cards.set_items(overview.checkpoints[:MAX_CARDS])
        self._paused_cards.set_goals(paused_goals)
        self._open_heading.set_text("In progress" if open_goals else "")
        self._open_cards.set_goals(open_goals)
        self._ended_heading.set_text("Ended meanwhile" if missed_goals else "Recent" if ended_goals else "")
        self._ended_cards.set_goals(missed_goals[:MAX_CARDS] or ended_goals[:MAX_RECENT_GOALS])


class GoalCard(QWidget):
    """A goal's status, outcome and spend. It is recreated when the goal's state or reason changes."""

    def __init__(self, actions: AppActions, goal: Goal) -> None:
        super().__init__()
        self._metadata_label, self._cause_label = ElidedLabel("", "small"), PlainLabel("", "muted")
        buttons = [Button("Open", partial(actions.show_window, goal.id))]
        if formatting.needs_user(goal):
            buttons.insert(0, Button(*actions.get_goal_actions(goal)[0], role="primary"))
        header = Row(StatusBadge(*formatting.get_status(goal)), (ElidedLabel(goal.outcome, "heading"), 1))
        text_column = Column(header, self._cause_label, self._metadata_label, spacing=6)
        self.setLayout(Column(Panel(Row((text_column, 1), *buttons, margin=14), "card")))

    def set_goal(self, goal: Goal) -> None:
        time_meter, _, cost_meter = get_budget_meters(goal, formatting.format_rounded_duration)
        self._cause_label.set_text(format_single_line(goal.cause, 300))
        metadata = formatting.join_with_dots(
            formatting.format_project_name(goal),
            formatting.format_task_count(goal),
            time_meter.text,
            "scripted, nothing spent" if goal.demo else cost_meter.text,
            "applied" if goal.applied else "",
        )
        self._metadata_label.set_text(metadata)


class GoalCardList(WidgetList[_CardKey, GoalCard]):
    """A column of goal cards that are updated in place."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__(lambda key: GoalCard(actions, self._goals_by_key[key]))
        self._goals_by_key: dict[_CardKey, Goal] = {}

    def set_goals(self, goals: list[Goal]) -> None:
        self._goals_by_key = {(goal.id, goal.state, goal.reason): goal for goal in goals}
        self.set_items(list(self._goals_by_key))
        for card, goal in zip(self.get_widgets(), goals, strict=True):
            card.set_goal(goal)


def _format_summary(missed_goals: list[Goal], pending_count: int) -> str:
    pending_text = "Nothing needs you."
    if pending_count:
        verb = "needs" if pending_count == 1 else "need"
        pending_text = f"{formatting.format_count(pending_count, 'item')} {verb} you."
    if not missed_goals:
        return pending_text
    done_count = sum(goal.state == GoalState.DONE for goal in missed_goals)
    counts = {"done": done_count, "failed or stopped": len(missed_goals) - done_count}
    counts_text = " and ".join(
        f"{formatting.format_count(count, 'goal')} {label}" for label, count in counts.items() if count
    )
    cost = sum(goal.spent.cost for goal in missed_goals if not goal.demo)
    return f"{counts_text}, for {format_cost(cost)}. {pending_text}"
