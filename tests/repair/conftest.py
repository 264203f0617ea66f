from tests.sweeps.conftest import rehearsed, story

__all__ = ["rehearsed", "story"]
