"""Which type of file system holds a path."""

import re
import subprocess
from pathlib import Path

_LINUX_TABLE = Path("/proc/self/mounts")
_BSD_LINE = re.compile(r"^.* on (/.*) \((\w+)[,)]", re.MULTILINE)


def kind_at(path: Path) -> str:
    """Empty where the system does not list its mounts."""
    kind, depth = "", 0
    for where, found in _mounts():
        if path.is_relative_to(where) and len(Path(where).parts) >= depth:
            kind, depth = found, len(Path(where).parts)
    return kind


def _mounts() -> list[tuple[str, str]]:
    try:
        if _LINUX_TABLE.exists():
            rows = (
                line.split(" ") for line in _LINUX_TABLE.read_text(errors="replace").splitlines()
            )
            return [(row[1].replace("\\040", " "), row[2]) for row in rows]
        listed = subprocess.run(["mount"], capture_output=True, errors="replace").stdout
    except OSError:
        return []
    return _BSD_LINE.findall(listed)
