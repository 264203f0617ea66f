from tests.operations.remote.conftest import network, world

__all__ = ["network", "world"]
