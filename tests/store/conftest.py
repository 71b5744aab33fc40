from contextlib import closing

import pytest

from lidloop.store.database import Database


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def database(store_path):
    with closing(Database(store_path)) as database:
        yield database
