"""Ended and removed goals release their disk space, and lose nothing."""

import random
import sqlite3
from contextlib import closing

from lidloop.protocol import control
from lidloop.store.database import Database
from lidloop.workspace.git.pack_pool import list_unshared_packs
from tests.support.goals import SOLVE
from tests.support.polling import wait_until
from tests.support.projects import run_git, write_files

FILE_COUNT, FILE_BYTES = 100, 20_000


def measure_packs(data_directory):
    sizes = {file.stat().st_ino: file.stat().st_size for file in data_directory.rglob("pack-*.pack")}
    return sum(sizes.values())


def test_ended_goals_share_their_snapshots_and_removal_releases_them(own_broker, launch_goal, project):
    generator, data_directory = random.Random(0), own_broker.home / "data"
    goals = []
    for file_count in (FILE_COUNT, 1, 1):
        write_files(
            project, {f"{index}.txt": generator.randbytes(FILE_BYTES).hex() for index in range(file_count)}
        )
        run_git(project, "add", ".")
        run_git(project, "commit", "-qm", "Change files")
        goals.append(launch_goal(SOLVE))
        goals[-1].wait_for_state("done")
    repositories = [data_directory / f"goals/{goal.id}/work/repository" for goal in goals]
    wait_until(lambda: not any(map(list_unshared_packs, repositories)))
    assert measure_packs(data_directory) < 1.5 * FILE_COUNT * FILE_BYTES

    for goal in goals[:2]:
        goal.send_request(control.Remove)
    run_git(repositories[2], "fsck", "--full", "--no-dangling")
    assert goals[2].send_request(control.Apply) == ["answer.txt"]
    goals[2].send_request(control.Remove)
    assert measure_packs(data_directory) == 0


def fill_and_delete_goal(database):
    for index in range(3):
        database.execute("INSERT INTO records (kind, goal, id) VALUES ('note', 'kept', ?)", f"{3 - index}")
    database.execute("INSERT INTO events (goal, text) VALUES ('removed', ?)", "x" * 5_000_000)
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert database.path.stat().st_size > 5_000_000
    database.delete_goal("removed")


def test_store_shrinks_after_a_removal(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        fill_and_delete_goal(database)
        database.release_free_pages()
        assert database.path.stat().st_size < 200_000


def test_store_without_auto_vacuum_shrinks_when_opened_and_keeps_its_order(tmp_path):
    path = tmp_path / "store.db"
    Database(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    with closing(Database(path)) as database:
        fill_and_delete_goal(database)
    with closing(Database(path)) as database:
        assert path.stat().st_size < 200_000
        assert [key for (key,) in database.execute("SELECT id FROM records ORDER BY rowid")] == [
            "3",
            "2",
            "1",
        ]
