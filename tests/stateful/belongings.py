"""What the person at clone a has that no commit holds. Foundry may destroy none of it."""

from tests.stateful.violation import require


class Belongings:
    def __init__(self, clone):
        self._clone = clone
        self._files = {}  # by path: a text that is in no other file
        self._movable = set()  # those that Foundry may move into its home
        self._stashes = set()

    def write(self, path, *, is_movable=False):
        self._files[path] = f"the only copy, number {len(self._files)}, of {path.name}\n"
        path.parent.mkdir(exist_ok=True)
        path.write_text(self._files[path])
        if is_movable:
            self._movable.add(path)

    def stash(self):
        self._clone.write({"notes": f"thought number {len(self._stashes)}\n"})
        self._clone.git("stash", "push", "-q", "--", "notes")
        self._stashes.add(self._clone.git("rev-parse", "refs/stash"))

    def make_way(self, text):
        """Move aside each folder of the checkout that `text` names. Returns how many there were."""
        in_the_way = [
            path
            for path in self._files
            if path.parent.parent == self._clone.path and path.parent.name in text
        ]
        for path in in_the_way:
            aside = path.parent.rename(self._clone.path.parent / path.parent.name)
            self._files[aside / path.name] = self._files.pop(path)
        return len(in_the_way)

    def make_way_for(self, commit):
        """Call this before the person's own Git checks that out, since it too would overwrite."""
        if self._files:
            self.make_way(self._clone.git("ls-tree", "--name-only", commit))

    def check(self):
        for path, text in self._files.items():
            saved = (self._clone.path / ".git/foundry").rglob(path.name)
            places = [path, *(saved if path in self._movable else ())]
            require(any(_holds(place, text) for place in places), "user's file lost", path)
        if self._stashes:
            lost = self._stashes - set(self._clone.git("stash", "list", "--format=%H").split())
            require(not lost, "user's stash lost", lost)


def _holds(path, text):
    return path.is_file() and path.read_text() == text
