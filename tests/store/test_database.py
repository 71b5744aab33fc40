import shutil
import sqlite3
from contextlib import closing

import pytest

from lidloop.errors import ErrorCode
from lidloop.store import schema
from lidloop.store.database import Database
from lidloop.store.table import RecordTable
from tests.support.errors import raises_error


def execute_sql(store_path, sql):
    with closing(sqlite3.connect(store_path)) as connection, connection:
        return connection.execute(sql).fetchall()


def create_store_with_records(store_path):
    with closing(Database(store_path)) as database, database.transaction():
        for index in range(100):
            RecordTable(database, "text", str, "goal").put(index, "x" * 1000)


def test_failed_nested_transaction_discards_its_records_and_callbacks(database):
    texts, callback_results = RecordTable(database, "text", str, "goal"), []
    with database.transaction():
        database.after_commit(lambda: callback_results.append(texts.get_all()))
        texts.put(1, "kept")
        with pytest.raises(RuntimeError), database.transaction():
            texts.put(2, "discarded")
            database.after_commit(lambda: callback_results.append("discarded"))
            raise RuntimeError
        assert callback_results == []
    assert callback_results == [["kept"]]


def test_failed_commit_callback_is_logged_and_later_callbacks_run(database, caplog):
    callback_results = []
    with database.transaction():
        database.after_commit(lambda: 1 / 0)
        database.after_commit(lambda: callback_results.append("ran"))
    assert callback_results == ["ran"]
    assert "ZeroDivisionError" in caplog.text


def test_records_keep_their_insertion_order_and_their_goal(database):
    first_table, second_table = (RecordTable(database, "text", str, goal_id) for goal_id in "ab")
    for key, text in [("t2", "first"), ("t10", "second"), ("t2", "changed")]:
        first_table.put(key, text)
    second_table.put("t2", "other goal")
    assert first_table.get_all() == ["changed", "second"]
    database.delete_goal("a")
    assert RecordTable(database, "text", str).get_all() == ["other goal"]


def test_missing_record_raises_key_error_with_its_key(database):
    with pytest.raises(KeyError, match=r"task.*'t9'"):
        RecordTable(database, "task", str, "goal")["t9"]


DAMAGE_FUNCTIONS = {
    "not a database": lambda content: b"not a database " * 100,
    "truncated": lambda content: content[: len(content) // 2],
    "last page zeroed": lambda content: content[:-4096] + bytes(4096),
}


@pytest.mark.parametrize("damage_content", DAMAGE_FUNCTIONS.values(), ids=DAMAGE_FUNCTIONS)
def test_damaged_store_is_refused_unmodified(store_path, damage_content):
    create_store_with_records(store_path)
    damaged_content = damage_content(store_path.read_bytes())
    store_path.write_bytes(damaged_content)
    with raises_error(ErrorCode.STORE_DAMAGED, "store.db"):
        Database(store_path)
    assert store_path.read_bytes() == damaged_content


@pytest.mark.parametrize(
    ("sql", "code", "cause"),
    [
        ("PRAGMA user_version = 999", ErrorCode.STORE_TOO_NEW, "999"),
        ("PRAGMA user_version = 0", ErrorCode.STORE_DAMAGED, "no format version"),
        ("DROP TABLE turns", ErrorCode.STORE_DAMAGED, "turns"),
    ],
)
def test_store_with_an_unknown_schema_is_refused_unmodified(store_path, sql, code, cause):
    create_store_with_records(store_path)
    execute_sql(store_path, sql)
    original_content = store_path.read_bytes()
    with raises_error(code, cause):
        Database(store_path)
    assert store_path.read_bytes() == original_content


def test_write_ahead_log_of_an_empty_store_is_not_deleted(database, tmp_path):
    RecordTable(database, "text", str, "goal").put(1, "only in the log")
    wal_path = shutil.copy(tmp_path / "store.db-wal", tmp_path / "empty.db-wal")
    original_content = wal_path.read_bytes()
    (tmp_path / "empty.db").touch()
    with raises_error(ErrorCode.STORE_DAMAGED, "empty.db-wal"):
        Database(tmp_path / "empty.db")
    assert wal_path.read_bytes() == original_content


def test_function_migration_runs_once(store_path, monkeypatch):
    create_store_with_records(store_path)

    def delete_first_record(connection):
        connection.execute("DELETE FROM records WHERE rowid = (SELECT min(rowid) FROM records)")

    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, delete_first_record])
    for _ in range(2):
        Database(store_path).close()
    assert execute_sql(store_path, "SELECT count(*) FROM records") == [(99,)]
    assert execute_sql(store_path, "PRAGMA user_version") == [(len(schema.MIGRATIONS),)]


def delete_records_and_fail(connection):
    connection.execute("DELETE FROM records")
    connection.execute("SELECT missing_column FROM records")


@pytest.mark.parametrize(
    "migration",
    [delete_records_and_fail, "DELETE FROM records; SELECT missing_column FROM records"],
    ids=["function", "script"],
)
def test_failed_migration_changes_nothing(store_path, migration):
    create_store_with_records(store_path)
    with closing(sqlite3.connect(store_path, isolation_level=None)) as connection:
        with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(sqlite3.OperationalError):
            monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, migration])
            schema.migrate(connection)
        assert schema.get_version(connection) == len(schema.MIGRATIONS)
        assert connection.execute("SELECT count(*) FROM records").fetchall() == [(100,)]
