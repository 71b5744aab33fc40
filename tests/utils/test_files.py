import resource

import pytest

from lidloop.utils.files import write_file_atomically


def test_new_file_is_private_and_existing_file_keeps_its_mode(tmp_path):
    path = tmp_path / "state"
    write_file_atomically(path, b"first")
    assert path.stat().st_mode & 0o777 == 0o600

    path.chmod(0o754)
    write_file_atomically(path, b"second")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"second", 0o754)


def test_failed_write_keeps_old_content_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_file_atomically(path, b"x" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]
