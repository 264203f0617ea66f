"""Stated limits on input. Each is far above ordinary use."""

from foundry_git.base.errors import LimitExceeded

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

CONFIG_BYTES = 256 * KIB
STORY_BYTES = 1 * MIB
BACKLOG_FILES = 5000
MESSAGE_BYTES = 64 * KIB
DATA_BYTES = 1 * MIB  # event data, an effect's result, a caller's plan
EVENT_BYTES = 8 * MIB  # one stored line; escaping can make a result six times as long
NESTING = 64
STEPS = 500
NAME_CHARS = 100
KEY_CHARS = 512
OPEN_EFFECTS = 1000
OUTPUT_FILES = 10_000
FILE_BYTES = 2 * GIB - 1  # an artifact, or all the outputs of one attempt
LOG_BYTES = 2 * GIB - 1
LOG_TAIL_BYTES = 64 * KIB
OBJECT_BYTES = 32 * MIB  # anything that is read into memory from Git
DURATION_S = 366 * 86400


def size_text(size_bytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{round(size_bytes / unit, 1):g} {name}"
    return f"{size_bytes} bytes"


def check_size(what: str, size_bytes: int, limit_bytes: int, hint: str) -> None:
    if size_bytes > limit_bytes:
        raise LimitExceeded(f"{what} is larger than the limit of {size_text(limit_bytes)}", hint)
