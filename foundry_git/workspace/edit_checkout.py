"""A person's checkout of a candidate. It remembers the commit that their edits are made on."""

import os
from contextlib import closing
from pathlib import Path

from foundry_git.base import failpoints, files
from foundry_git.base.errors import StepFailed, Usage
from foundry_git.base.ids import Oid
from foundry_git.git.changes import changes_between
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.workspace import files_in_the_way
from foundry_git.workspace.linked_worktree import LinkedWorktree, free_admin
from foundry_git.workspace.private_repository import Template
from foundry_git.workspace.worktree_head import write_shared

_RECORD = "foundry-edit"


class EditCheckout:
    def __init__(self, repo: Repo, path: Path, admin: Path | None = None) -> None:
        self._repo, self.path = repo, path
        template = Template(repo, with_credentials=True)
        self._worktree = LinkedWorktree(
            repo, path, template, admin=admin or free_admin(repo, path), is_a_persons=True
        )

    @classmethod
    def at(cls, repo: Repo, path: Path) -> "EditCheckout | None":
        """Return the checkout in that folder, moved or not, if `create` made it for `repo`."""
        if not (path / ".git").is_file():
            return None
        done = Git(path).attempt("rev-parse", "--absolute-git-dir")
        admin = Path(os.fsdecode(done.stdout).removesuffix("\n"))
        is_ours = (
            not done.returncode
            and admin.parent.resolve() == (repo.common_dir / "worktrees").resolve()
        )
        return cls(repo, path, admin) if is_ours and (admin / _RECORD).is_file() else None

    def create(self, run: str, commit: Oid, files_of: Oid) -> None:
        """Make the checkout.

        Its folder must be new or empty, or be what a kill left of this same call.
        """
        names = os.listdir(self.path) if self.path.is_dir() else []
        # Without a record, nobody has been told of the folder. If Git has forgotten it, they were.
        if self._worktree.is_intact() or (self._worktree.is_linked() and names == [".git"]):
            files.remove_tree(self.path)
        elif names or self.path.is_file():
            raise Usage(
                f"{self.path} exists, and is not empty; nothing was written", "name a new folder"
            )
        self._worktree.create(commit)
        self._worktree.fill(commit)
        self.show(run, commit, files_of)

    def show(self, run: str, commit: Oid, files_of: Oid) -> None:
        """Replace the tracked files. Ignored ones, such as a virtual environment, stay."""
        git = self._worktree.git
        changes = changes_between(git, git.text("write-tree"), files_of)
        files_in_the_way.refuse_to_overwrite(git, changes, "move those aside, or name a new folder")
        git.output("read-tree", "--reset", "-u", files_of)
        self._set_head(commit)
        self._remember(run, commit)

    @property
    def record(self) -> tuple[str, Oid]:
        """The run, and the commit that the edits are made on."""
        run, _, commit = (self._worktree.admin / _RECORD).read_text().strip().partition(" ")
        return run, Oid(commit)

    def snapshot(self) -> Oid:
        """Write the tree of its files, committed or not, less the ignored ones."""
        known = self._repo.objects.commit(self.record[1]).tree
        try:
            tree = self._worktree.snapshot(known, leave_out=(), keep=())
            _, has_new_gitlinks = self._repo.objects.sync_new(tree, known)
            nested = has_new_gitlinks or (self.path / ".gitmodules").exists()
            if nested and (why := self._worktree.unrecordable(known, tree)):
                raise StepFailed(why)
        except StepFailed as error:
            raise Usage(
                f"the edit in {self.path} cannot be taken: {error.message}",
                "mend that, and run the command again",
            ) from None
        return tree

    def head(self) -> Oid | None:
        found = self._worktree.git.ask("rev-parse", "-q", "--verify", "HEAD")
        return Oid(found.decode().strip()) if found else None

    def taken(self, edit: Oid) -> None:
        """Note that later edits are made on `edit`.

        A branch that the person is on stays where it is.
        """
        if self._worktree.head.detached_at():
            self._set_head(edit)
        self._remember(self.record[0], edit)

    def _set_head(self, commit: Oid) -> None:
        with closing(self._worktree.head) as head:
            head.set(commit)

    def _remember(self, run: str, commit: Oid) -> None:
        failpoints.reach("edit.remembering")
        write_shared(self._worktree.admin / _RECORD, f"{run} {commit}\n".encode())
