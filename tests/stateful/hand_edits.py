"""What a person types into a run's checkout, or on a branch of their own."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.stateful.profiles import PROTECTED


@dataclass
class Edit:
    """A folder, and the lines that have changed in it since a run last took it."""

    folder: Path
    added: set = field(default_factory=set)
    removed: set = field(default_factory=set)

    def write(self, edits, stamp):
        """As the agent does: FILE:title, FILE:end, FILE:bug or FILE:clash."""
        for edit in edits.split():
            file, where = edit.split(":")
            path = self.folder / file
            lines = path.read_text().splitlines() if path.exists() else []
            if where == "title":
                rest = [line for line in lines if not line.startswith("title-")]
                self._save(path, lines, [f"title-{stamp}-{file}", *rest])
            else:
                kind = "line" if where == "end" else where
                self._save(path, lines, [*lines, f"{kind}-{stamp}-{file}"])

    def lines(self):
        return {word for path in self.folder.glob("*.txt") for word in path.read_text().split()}

    def drop(self, *prefixes):
        for path in self.folder.glob("*.txt"):
            lines = path.read_text().splitlines()
            self._save(path, lines, [line for line in lines if not line.startswith(prefixes)])

    def mend(self):
        """Settle marks in favour of the run's title, and take out what may not land."""
        for path in self.folder.glob("*.txt"):
            lines, kept, side = path.read_text().splitlines(), [], None
            for line in lines:
                if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
                    side = line[0]
                elif not (side == "<" and line.startswith("title-")):
                    kept.append(line)
            self._save(path, lines, kept)
        self.drop("bug-", "clash-")
        for name in (PROTECTED, "settings", "needs/unknown"):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "needs/core").touch()

    def _save(self, path, old, new):
        if old != new:
            path.write_text("".join(f"{line}\n" for line in new))
            self.removed |= set(old) - set(new)
            self.added = (self.added | (set(new) - set(old))) - self.removed
