from tests.operations.remote.conftest import background, network, world

__all__ = ["background", "network", "world"]
