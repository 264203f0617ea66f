"""Where features keep what belongs to a run: saved work and logs."""

from pathlib import Path
from typing import Final, Literal

SAVED = "refs/foundry/saved/"
EDITED = "refs/foundry/edited/"
#: Work that no candidate holds is a step's, or else a person's.
SavedKind = Literal["saved", "edited"]
SAVED_KIND: Final = "saved"
EDITED_KIND: Final = "edited"


def saved_refs(kind: SavedKind) -> str:
    return SAVED if kind == SAVED_KIND else EDITED


def saved_dir(home: Path, run_id: str, kind: SavedKind = SAVED_KIND) -> Path:
    return home / kind / run_id


def logs_dir(home: Path, run_id: str) -> Path:
    return home / "logs" / run_id


def log_path(home: Path, run_id: str, step: str, attempt: int) -> Path:
    return logs_dir(home, run_id) / f"{step}.{attempt}.log"
