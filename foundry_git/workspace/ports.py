"""Blocks of TCP ports that no two holders on this machine share."""

import socket
from contextlib import suppress

PORTS = 10
_FIRST, _BLOCKS = 20_000, 1_100  # below the ports that a kernel hands out by itself


def reserve(wish: int) -> tuple[int, socket.socket] | None:
    """Return the first port of a free block, and a socket that holds the block until closed.

    That socket is bound to the port after the block, and never listens. The same `wish` gives the
    same block if it is free. None if no socket can be bound here.
    """
    for number in range(wish, wish + _BLOCKS):
        first = _FIRST + number % _BLOCKS * (PORTS + 1)
        if holder := _bound(first + PORTS):
            if all(map(_is_free, range(first, first + PORTS))):
                return first, holder
            holder.close()
    return None


def _is_free(port: int) -> bool:
    if found := _bound(port):
        found.close()
    return found is not None


def _bound(port: int) -> socket.socket | None:
    with suppress(OSError):
        made = socket.socket()
        try:
            made.bind(("", port))
        except OSError:
            made.close()
            raise
        return made
    return None
