from lidloop.contract.config import Price, load_config
from lidloop.host import autostart, paths
from lidloop_desktop.preferences import Preferences
from lidloop_desktop.ui import theme
from tests.desktop.ui_driver import fill_form, find_window


def open_settings(controller, **values):
    controller.open_settings()
    return fill_form("Settings", **values)


def test_only_changed_keys_are_written(ui, controller, broker):
    broker.write_config('# mine\n[budget]\ntime = "90 min"\n')
    dialog = open_settings(
        controller,
        budget__cost="$7",
        power__keep_awake="never",
        model__price__input="0",
        model__price__output="2",
    )
    ui.click_button(dialog, "Close")
    config = load_config(paths.get_config_path())
    assert (config.budget.cost, config.power.keep_awake, config.model.price) == (7, "never", Price(0, 2))
    text = paths.get_config_path().read_text()
    assert text.startswith('# mine\n[budget]\ntime = "90 min"\n')
    assert "tokens" not in text


def test_an_invalid_value_is_rejected_below_its_field(ui, controller):
    dialog = open_settings(controller, budget__time="30")
    ui.click_button(dialog, "Close")
    assert dialog.isVisible()
    assert dialog.binding.fields_by_key["budget.time"].error_label.text().startswith("30 has no unit")
    assert not paths.get_config_path().exists()


def test_an_invalid_api_key_and_a_missing_keyring_are_reported(ui, controller, prepare_goal, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", prepare_goal(key="valid-key").server.url)
    panel = open_settings(controller).api_key_panel
    panel.key_input.setText("invalid-key")
    ui.click_button(panel, "Check and save")
    ui.wait_until(lambda: panel.status_label.property("role") == "error")
    assert "keyring" not in panel.status_label.text()
    panel.key_input.setText("valid-key")
    ui.click_button(panel, "Check and save")
    ui.wait_for_text(panel, "The key works, but only until the broker stops. There is no keyring")


def test_the_welcome_dialog_toggles_autostart_which_is_off_by_default(ui, controller):
    controller.open_welcome()
    assert not autostart.is_enabled()
    for expected in (True, False):
        ui.click_button(
            find_window("Welcome to Lidloop"), "Start at login, so that goals resume after a reboot"
        )
        assert autostart.is_enabled() == expected


def test_the_dark_theme_is_applied_immediately_and_saved(controller):
    open_settings(controller).appearance_field.set_editor_value("dark")
    assert theme.get_color("window").lightness() < theme.get_color("text").lightness()
    assert controller.preferences.get_appearance() == "dark"


def test_preferences_are_read_from_the_released_keys_of_desktop_ini():
    lines = [
        "[General]",
        "appearance=dark",
        r'draft="{\"outcome\": \"Mine\"}"',
        "seen=12.5",
        "welcomed=true",
        "window=@ByteArray(abc)",
    ]
    (paths.get_data_directory() / "desktop.ini").write_text("\n".join(lines))
    preferences = Preferences()
    assert preferences.get_appearance() == "dark"
    assert preferences.get_goal_draft() == {"outcome": "Mine"}
    assert preferences.get_last_seen_at() == 12.5
    assert preferences.was_welcome_shown()
    assert preferences.get_window_geometry().data() == b"abc"
