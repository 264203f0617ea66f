"""Noticing an editable Python install, through which a workspace would test the wrong code."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_ASK = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"


def editable_warning(checkout: Path | None) -> str | None:
    """A warning, if the `python` that steps will find imports code from the user's checkout."""
    python = shutil.which("python") or shutil.which("python3")
    if not (checkout and python and any((checkout / name).is_file() for name in _PROJECT_FILES)):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        asked = subprocess.run([python, "-c", _ASK], cwd="/", capture_output=True, timeout=10)
        for folder in map(Path, os.fsdecode(asked.stdout).splitlines()):
            for pattern in ("*.pth", "*.egg-link", "__editable__*.py", "_editable_impl_*.py"):
                for path in folder.glob(pattern):
                    if _points_into(path, checkout):
                        return (
                            f"{path} makes Python import from {checkout}, so tests may check that "
                            "code and not the candidate; give the profile a `setup` that installs "
                            "the project into a virtual environment inside the workspace"
                        )
    return None


def _points_into(path: Path, checkout: Path) -> bool:
    text, top = path.read_bytes() + b"\n", os.fsencode(checkout)
    return any(top + end in text for end in (b"/", b"\n", b"'", b'"'))
