import fcntl
import subprocess
import sys
import threading

from lidloop.host import locks, paths


def test_the_tray_lock_is_exclusive_until_its_holder_is_killed():
    program = "from lidloop.host import locks; print(locks.acquire_tray_lock(), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert locks.is_tray_running() and not locks.acquire_tray_lock()
        holder.kill()
    assert not locks.is_tray_running()


def test_a_brief_shared_lock_is_not_mistaken_for_a_holder():
    with (paths.get_runtime_directory() / "example.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        threading.Timer(0.05, fcntl.flock, [lock_file, fcntl.LOCK_UN]).start()
        assert locks.try_acquire("example") is not None
