"""Where things live: under `refs/foundry/`, and in Foundry Home."""

from pathlib import Path
from typing import Final, Literal

from foundry_git.model.evidence import RevisionKind

RUNS = "refs/foundry/runs/"
PINS = "refs/foundry/pins/"
ORPHANS = "refs/foundry/orphans/"
SAVED = "refs/foundry/saved/"
EDITED = "refs/foundry/edited/"
REMOTES = "refs/foundry/remotes/"
REVISIONS: dict[RevisionKind, str] = {
    "artifact": "refs/foundry/artifacts/",
    "overlay": "refs/foundry/overlays/",
}
#: Work that no candidate holds is a step's, or else a person's.
SavedKind = Literal["saved", "edited"]
SAVED_KIND: Final = "saved"
EDITED_KIND: Final = "edited"


def pin_ref(run_id: str, oid: str) -> str:
    return f"{PINS}{run_id}.{oid}"


def orphan_ref(run_id: str, tip: str) -> str:
    return f"{ORPHANS}{run_id}/{tip}"


def saved_refs(kind: SavedKind) -> str:
    return SAVED if kind == SAVED_KIND else EDITED


def saved_dir(home: Path, run_id: str, kind: SavedKind = SAVED_KIND) -> Path:
    return home / kind / run_id


def logs_dir(home: Path, run_id: str) -> Path:
    return home / "logs" / run_id


def log_path(home: Path, run_id: str, step: str, attempt: int) -> Path:
    return logs_dir(home, run_id) / f"{step}.{attempt}.log"
