from tests.support.workspaces import harness, layering

__all__ = ["harness", "layering"]
