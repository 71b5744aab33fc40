from tests.support.dependencies import registry

__all__ = ["registry"]
