"""The database schema. Its version is the number of migrations that have run."""

import sqlite3
from collections.abc import Callable

type Migration = str | Callable[[sqlite3.Connection], None]
"""An SQL script, or a function for changes that SQL cannot express. It must not commit."""

# Append only: the statements of a released migration never change.
MIGRATIONS: list[Migration] = [
    """
    -- Small JSON documents; see `RecordTable`.
    CREATE TABLE records (kind TEXT, goal TEXT, id TEXT, state TEXT, body TEXT, UNIQUE (goal, kind, id));
    CREATE INDEX records_by_state ON records (kind, state);

    -- AUTOINCREMENT, so that removing a goal never reuses an event seq or message id that a client has seen.
    CREATE TABLE events (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, goal TEXT, session TEXT, kind TEXT,
        text TEXT, data BLOB
    );
    CREATE INDEX events_by_goal ON events (goal);

    CREATE TABLE mail (
        id INTEGER PRIMARY KEY AUTOINCREMENT, goal TEXT, sender TEXT, recipient TEXT, key TEXT, at REAL,
        unread INTEGER, text TEXT, UNIQUE (sender, key)
    );
    CREATE INDEX mail_unread ON mail (recipient) WHERE unread;

    CREATE TABLE turns (
        seq INTEGER PRIMARY KEY, goal TEXT, session TEXT, step INTEGER, at REAL, kind TEXT,
        prompt INTEGER, output INTEGER, blocks BLOB
    );
    CREATE INDEX turns_by_session ON turns (goal, session);

    CREATE TABLE charges (
        id INTEGER PRIMARY KEY, goal TEXT, session TEXT, model TEXT, purpose TEXT, at REAL, state TEXT,
        tokens INTEGER, cache_read INTEGER, output INTEGER, cost REAL
    );
    CREATE INDEX charges_by_goal ON charges (goal);
    """,
    """
    -- The cost of every billed request. It outlives the goal; see `DailyLedger`.
    CREATE TABLE spend (id INTEGER PRIMARY KEY, at REAL, project TEXT, cost REAL);
    CREATE INDEX spend_by_time ON spend (at, cost);
    INSERT INTO spend (at, project, cost)
        SELECT at, json_extract(body, '$.folder'), cost FROM charges JOIN records USING (goal)
        WHERE kind = 'goal' AND iif(json_valid(body), NOT json_extract(body, '$.demo'), 0) AND cost > 0;
    """,
]

GOAL_TABLES = ("records", "events", "mail", "turns", "charges")
TABLES = (*GOAL_TABLES, "spend")


def get_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Run the outstanding migrations. Each commits together with its version number, or not at all."""
    for index in range(get_version(connection), len(MIGRATIONS)):
        migration = MIGRATIONS[index]
        with connection:
            if isinstance(migration, str):
                connection.executescript(f"BEGIN; {migration}")
            else:
                connection.execute("BEGIN")
                migration(connection)
            connection.execute(f"PRAGMA user_version = {index + 1}")


def find_damage(connection: sqlite3.Connection) -> str | None:
    """Describe the first structural fault of the database, or return None if it has none."""
    (report,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if report != "ok":
        return str(report).splitlines()[-1]
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    version = get_version(connection)
    if version <= 0 and tables:
        return "it has tables but no format version, so Lidloop did not create it"
    if version == len(MIGRATIONS) and (missing_tables := set(TABLES) - tables):
        return f"it lacks the tables {', '.join(sorted(missing_tables))}"
    return None
