from tests.store.support import runs, spawn, store

__all__ = ["runs", "spawn", "store"]
