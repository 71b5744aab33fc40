"""Generates docs/images from the demo, on a private X server: `python -m tests.desktop.screenshots`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageQt
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from lidloop.protocol import control
from lidloop_desktop.app import create_application
from lidloop_desktop.controller import AppController
from lidloop_desktop.tray import TrayIcon
from lidloop_desktop.ui import theme
from tests.desktop.ui_driver import create_standalone_driver, find_menu_item, find_window, get_visible_text
from tests.desktop.virtual_desktop import VirtualDesktop
from tests.support.broker import BrokerHarness
from tests.support.isolation import create_isolated_environment
from tests.support.projects import make_project

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs/images"
SCALE = 2
WIDTH, HEIGHT = 1300, 860
TRAY_HEIGHT = 28
# Selects the font Inter if it is installed.
FONT_CONFIG = """<fontconfig><alias binding="strong">
<family>sans-serif</family><prefer><family>Inter</family></prefer></alias></fontconfig>"""

ui = create_standalone_driver()


@contextmanager
def run_app() -> Iterator[tuple[AppController, VirtualDesktop, BrokerHarness]]:
    with tempfile.TemporaryDirectory() as directory:
        environment = create_isolated_environment(Path(directory))
        home = Path(environment["HOME"])
        environment |= {"LIDLOOP_HOME": str(home / ".lidloop"), "QT_SCALE_FACTOR": str(SCALE)}
        (home / ".fonts.conf").write_text(FONT_CONFIG)
        broker = BrokerHarness(environment).start()
        try:
            with VirtualDesktop(environment, (WIDTH * SCALE, HEIGHT * SCALE)) as desktop:
                desktop.start_xembed_tray(TRAY_HEIGHT * SCALE, WIDTH * SCALE)
                os.environ.clear()
                os.environ.update(desktop.environment)
                app, controller = create_application()
                controller.broker.start()
                yield controller, desktop, broker
                app.shutdown()
        finally:
            broker.close()


def save_image(image: Image.Image, name: str) -> None:
    image.convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
        IMAGE_DIRECTORY / f"{name}.png", optimize=True
    )


def capture_widget(widget: QWidget, name: str) -> None:
    ui.qtbot.wait(700)  # for the broker's replies
    assert str(Path.home().parent) not in get_visible_text(widget), f"{name} shows a temporary path"
    save_image(ImageQt.fromqpixmap(widget.grab()), name)


def capture_menu(controller: AppController, desktop: VirtualDesktop) -> None:
    background = QWidget(None, Qt.WindowType.FramelessWindowHint | Qt.WindowType.BypassWindowManagerHint)
    background.setStyleSheet("background: #c9cde6")
    background.setGeometry(0, TRAY_HEIGHT, WIDTH, HEIGHT)
    background.show()
    menu = TrayIcon(controller, controller).menu
    ui.qtbot.wait(1000)
    desktop.click_at((WIDTH - 14) * SCALE, TRAY_HEIGHT * SCALE - 3, button=3)
    ui.wait_until(menu.isVisible)
    desktop.press_keys("Down Right")
    submenu = find_menu_item(menu, "A bill").menu()
    ui.wait_until(submenu.isVisible)
    ui.qtbot.wait(500)
    rect = menu.geometry().united(submenu.geometry()).adjusted(-24, 0, 0, 24)
    save_image(
        desktop.take_screenshot((rect.left() * SCALE, 0, WIDTH * SCALE, rect.bottom() * SCALE)), "menu"
    )
    desktop.press_keys("Escape Escape")
    background.close()


def capture_new_goal(controller: AppController) -> None:
    make_project(Path.home() / "code/exporter", {"tests/test_export.py": ""})
    controller.open_new_goal()
    dialog = find_window("New goal")
    dialog.load_table(
        {
            "folder": "~/code/exporter",
            "outcome": "Exports stream rows instead of loading the whole table",
            "constraints": ["Do not change the public API"],
            "permissions": {"network": ["localhost:5432"]},
        }
    )
    capture_widget(dialog, "new-goal")
    dialog.close()


def main() -> None:
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    with run_app() as (controller, desktop, broker):
        goal_id = broker.call(control.LaunchDemo("5e1f07a3")).id
        [checkpoint] = ui.wait_until(lambda: controller.broker.overview.checkpoints)
        ui.wait_until(lambda: controller.broker.get_goal(goal_id).tasks_done)
        capture_menu(controller, desktop)
        window = controller.show_window()
        window.resize(1120, 700)
        for tab_name in ("Overview", "Plan"):
            ui.open_tab(controller, goal_id, tab_name)
            capture_widget(window, tab_name.lower())
        ui.click_button(ui.open_checkpoint(controller, checkpoint), "Approve")
        ui.wait_until(lambda: controller.broker.get_goal(goal_id).state == "done")
        theme.apply_theme("dark")
        for tab_name in ("Messages", "Spend", "Changes"):
            ui.open_tab(controller, goal_id, tab_name)
            capture_widget(window, tab_name.lower())
        window.close()
        theme.apply_theme("light")
        capture_new_goal(controller)


if __name__ == "__main__":
    main()
