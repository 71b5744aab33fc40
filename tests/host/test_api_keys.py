import os
import signal

import pytest

from lidloop.contract.config import load_config
from lidloop.errors import ErrorCode
from lidloop.host import api_keys
from tests.host.gnome_keyring import SECRETS, start_keyring
from tests.support.errors import raises_error

URL = "http://127.0.0.1:9"


@pytest.fixture
def keyring(bus, tmp_path, monkeypatch):
    return start_keyring(bus, tmp_path, monkeypatch)


def test_a_key_is_stored_for_one_server_until_it_is_deleted(keyring):
    api_keys.store_key(URL + "/", "made-up-key")
    assert api_keys.load_key(URL) == "made-up-key"
    assert api_keys.load_key("http://127.0.0.1:10") is None
    api_keys.delete_key(URL)
    assert api_keys.load_key(URL) is None


def test_a_locked_keyring_raises_instead_of_reporting_no_key(keyring, bus):
    api_keys.store_key(URL, "made-up-key")
    bus.call_method(SECRETS, "Lock", "ao", [f"{SECRETS.path}/collection/login"])
    with raises_error(ErrorCode.KEYRING_UNAVAILABLE, "Unlock the keyring"):
        api_keys.load_key(URL)


def test_an_unresponsive_keyring_times_out(keyring, monkeypatch):
    monkeypatch.setattr(api_keys, "READ_TIMEOUT_SECONDS", 1)
    keyring.send_signal(signal.SIGSTOP)
    with raises_error(ErrorCode.KEYRING_UNAVAILABLE, "did not respond in 1 s"):
        api_keys.load_key(URL)


def test_without_a_keyring_load_returns_none_and_store_raises_with_a_remedy():
    assert api_keys.load_key(URL) is None
    with raises_error(ErrorCode.KEYRING_UNAVAILABLE, r"no keyring.*ANTHROPIC_API_KEY"):
        api_keys.store_key(URL, "made-up-key")


def test_the_base_url_variable_overrides_the_config(tmp_path):
    config_path = tmp_path / "config.toml"
    assert api_keys.get_server_url(load_config(config_path), {}) == api_keys.DEFAULT_URL
    config_path.write_text('[model]\nbase_url = "http://127.0.0.1:10/"')
    assert api_keys.get_server_url(load_config(config_path), {}) == "http://127.0.0.1:10"
    assert api_keys.get_server_url(load_config(config_path), os.environ) == os.environ["ANTHROPIC_BASE_URL"]
