"""Files of variables, such as `.env`: reading them, and copying them without some variables."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foundry_git.base import limits

_NAME = re.compile(r"\.env.*|.*\.env|\.dev\.vars|\.npmrc|\.pypirc")
_ASSIGNMENT = re.compile(
    r"""(?:^|(?<=\ufeff))[ \t]*+(?:export[ \t]++)?([^\s=#\ufeff]++)[ \t]*+=[ \t]*+"""
    r"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|((?:[^\n#]|(?<!\s)#)*+)).*\n?""",
    re.MULTILINE,
)


def variables_in(path: Path) -> dict[str, str]:
    """Return the variables that the file sets; none if it is another kind of file."""
    return {
        name: double.replace("\\n", "\n").replace('\\"', '"') or single or bare.strip()
        for name, double, single, bare in _ASSIGNMENT.findall(_read(path, limits.CONFIG_BYTES))
    }


def copy_without(source: Path, target: Path, names: Collection[str]) -> bool:
    """Copy the file less the lines that set those variables. If it has none, only return False."""
    text = _read(source) if names else ""
    rest = _ASSIGNMENT.sub(lambda line: "" if line[1] in names else line[0], text)
    if rest == text:
        return False
    target.touch(0o600, exist_ok=False)
    target.write_bytes(os.fsencode(rest))
    shutil.copystat(source, target)
    return True


def _read(path: Path, most_bytes: int = -1) -> str:
    with suppress(OSError):
        # A password manager may serve it through a pipe, which would block.
        if _NAME.fullmatch(path.name) and path.is_file():
            with path.open("rb") as file:
                return os.fsdecode(file.read(most_bytes))
    return ""
