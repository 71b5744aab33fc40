import pytest

from lidloop.sandbox import bubblewrap
from tests.support.workspaces import WorkspaceHarness


@pytest.fixture
async def rig(tmp_path, project):
    rig = WorkspaceHarness(tmp_path, project)
    yield rig
    await rig.close()


@pytest.fixture(params=["overlay", "outer overlay", "copies"])
def layering(request, monkeypatch):
    """Each way in which ignored files come along. The second is for a bubblewrap older than 0.11."""
    supports = bubblewrap.supports_option

    async def old_bubblewrap(option):
        return option != "--overlay" and await supports(option)

    async def cannot(folder):
        return False

    if request.param == "outer overlay":
        monkeypatch.setattr(bubblewrap, "supports", old_bubblewrap)
    if request.param == "copies":
        monkeypatch.setattr(bubblewrap, "can_overlay", cannot)
