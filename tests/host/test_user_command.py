import psutil

from lidloop.host import user_command
from lidloop.host.user_command import run_user_command
from tests.support.polling import wait_until


async def test_the_command_receives_the_event_on_stdin_and_no_api_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await run_user_command("cat > event; env > env", b'{"text": "$(touch ran)"}')
    assert (tmp_path / "event").read_text() == '{"text": "$(touch ran)"}'
    assert "ANTHROPIC_API_KEY" not in (tmp_path / "env").read_text()


async def test_a_failing_command_is_logged_with_its_exit_code(caplog):
    await run_user_command("exit 7", b"{}")
    assert "[notify] command exited with code 7" in caplog.text


async def test_a_command_that_times_out_is_killed_with_its_children(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_command, "COMMAND_TIMEOUT_SECONDS", 1)
    await run_user_command("sleep 600 & echo $! > pid; wait", b"{}")
    assert "[notify] command timed out after 1 s" in caplog.text
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
