from tests.sharing.conftest import network, world

__all__ = ["network", "world"]
