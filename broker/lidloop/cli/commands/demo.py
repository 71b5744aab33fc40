"""`demo`: a scripted goal that needs no key."""

import click

from lidloop.cli import formatting
from lidloop.cli.follow.follower import GoalFollower, create_display
from lidloop.cli.launch import launch_goal
from lidloop.cli.output import json_option, print_lines
from lidloop.protocol.control import Answer, LaunchDemo
from lidloop.protocol.launch import generate_goal_id
from lidloop.protocol.records import Checkpoint


@click.command("demo")
@json_option
def run_demo(as_json: bool) -> None:
    """Watch a team fix a sample project. Needs no key.

    The model is scripted. The broker, the sandbox, git and the checks are the real ones.
    """
    print_lines(
        "This is a demo: the model is scripted, so it needs no key and costs nothing.",
        "The broker, the sandbox, git and the checks are the real ones.",
        "",
        to_stderr=as_json,
    )
    started = launch_goal(LaunchDemo(generate_goal_id()), to_stderr=as_json)
    DemoFollower(started, create_display(to_stderr=as_json)).follow(print_goal=as_json)


class DemoFollower(GoalFollower):
    """A follower that answers checkpoints itself when there is no terminal."""

    def present_checkpoint(self, checkpoint: Checkpoint) -> bool:
        if self.can_prompt:
            return super().present_checkpoint(checkpoint)
        self.display.print_lines("", *formatting.format_checkpoint(checkpoint))
        option = 1 if checkpoint.options else None
        choice = "chooses option 1" if option else "approves"
        self.display.print_lines(
            f"There is no terminal to ask, so the demo {choice} by itself. A real goal would wait.", ""
        )
        self.call(Answer(checkpoint.id, True, option))
        return True
