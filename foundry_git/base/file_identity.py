"""Telling a file from a copy of it, across a rename and a restart of the machine."""

import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_STATX_BYTES, _BTIME_OFFSET = 256, 80


class FileIdentity(NamedTuple):
    """An inode's number is not given out again while a process has that file open.

    The other fields tell it from the same number on another file system.
    """

    inode: int
    born_ns: int  # 0 where the system does not say
    file_system: int
    boot: str  # "" where the system does not say

    def is_same_file(self, other: "FileIdentity") -> bool:
        if self.inode != other.inode:
            return False
        if self.born_ns and other.born_ns and self.born_ns != other.born_ns:
            return False
        # A snapshot keeps both of those. A file system's id may change at a restart, so it is
        # compared only within one boot.
        same_boot = bool(self.boot) and self.boot == other.boot
        return not same_boot or self.file_system == other.file_system


def identify(descriptor: int) -> FileIdentity:
    boot = ""
    with suppress(OSError):
        boot = _BOOT_ID.read_text().strip()
    inode, file_system = os.fstat(descriptor).st_ino, os.fstatvfs(descriptor).f_fsid
    return FileIdentity(inode, _born_ns(descriptor), file_system, boot)


def _born_ns(descriptor: int) -> int:
    """Return when the inode was made.

    On Linux no program can set that, but `os.stat` leaves it out.
    """
    if sys.platform != "linux":
        return 0
    import ctypes

    statx = getattr(ctypes.CDLL(None), "statx", None)
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer) != 0:
        return 0
    (filled,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if filled & _STATX_BTIME else 0
