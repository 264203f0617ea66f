"""The `.git` folder of a private workspace: the user's repository as a step may have it.

It borrows the objects, and copies the refs, settings and hooks. Nothing in it is ever copied back.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.ids import digest_of
from foundry_git.git import settings
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo
from foundry_git.git.settings import Setting

_WHY_NOT = "a step cannot push; Foundry lands its work"
#: `git push` quotes the first as a bad value, and stops. The second is for other programs.
NO_PUSH = (
    Setting("push.recursesubmodules", f"({_WHY_NOT})"),
    Setting(f"url./{_WHY_NOT}/.pushinsteadof", ""),
)
_OWN = (
    Setting("core.bare", "false"),
    Setting("core.sparsecheckout", "false"),
    Setting("core.splitindex", "false"),  # the controller reads the index, from elsewhere
    Setting("core.fsmonitor", "false"),
    Setting("gc.auto", "0"),
    Setting("maintenance.auto", "false"),
    *NO_PUSH,
)
#: They say where things are, or how to push.
_NOT_COPIED = re.compile(
    r"core\.(worktree|repositoryformatversion|bare|sharedrepository)\Z"
    r"|(extensions|include|includeif|foundry)\.|lfs\.storage\Z|.*\.(pushurl|pushinsteadof)\Z",
    re.DOTALL,
)
_REFS = ("refs/heads", "refs/tags", "refs/remotes", "refs/notes")
_FILES = ("shallow", "info/exclude", "info/attributes")
_SHAPES_FILES = (
    *("filter.", "lfs.fetch", "core.autocrlf", "core.eol"),
    *("core.symlinks", "core.attributesfile"),
)


class Template:
    """What every private repository of one controller starts from."""

    def __init__(self, repo: Repo, *, with_credentials: bool, withheld: Iterable[str] = ()) -> None:
        self._repo, self.with_credentials = repo, with_credentials
        # A filter may be a script of the candidate's. LFS is not, and may need a token.
        has_filter = any(re.match(r"filter\.(?!lfs\.)", key) for key in repo.settings)
        #: Empty values for the secrets that the controller's own Git must not hand on there.
        self.blanked = dict.fromkeys(withheld if has_filter else (), "")

    @cached_property
    def settings(self) -> list[Setting]:
        """All that hold in the user's checkout."""
        return settings.read(self._repo.git)

    @cached_property
    def shape(self) -> str:
        """Changes when the same commit would be checked out as other bytes."""
        data = settings.as_file(s for s in self.settings if s.key.startswith(_SHAPES_FILES))
        data += os.environb.get(b"GIT_LFS_SKIP_SMUDGE", b"")
        with suppress(OSError):
            data += (self._repo.common_dir / "info/attributes").read_bytes()
        return digest_of(data)

    def write(self, folder: Path) -> None:
        """Fill `folder`, which does not exist, with all but HEAD and the index."""
        common = self._repo.common_dir
        for name in ("objects/info", "objects/pack", "refs/heads", "refs/tags", "info"):
            (folder / name).mkdir(parents=True)
        (folder / "objects/info/alternates").write_bytes(os.fsencode(common / "objects") + b"\n")
        (folder / "config").write_bytes(self._config(folder))
        self._write_refs(folder)
        for name in _FILES:
            with suppress(FileNotFoundError):
                shutil.copyfile(common / name, folder / name)
        for source in self._repo.filter_folders:
            _copy(source, folder / source.name)
        if self._hooks:
            _copy(self._hooks, folder / "hooks")

    def fingerprint(self) -> str:
        """Return a value that changes with the user's refs and files that `write` copies."""
        repo = self._repo
        refs = (f"{repo.formats.refs_dir}/{name}" for name in (*_REFS, "packed-refs", "reftable"))
        copied = (f"{repo.common_dir}/{name}" for name in _FILES)
        return files.fingerprint([*refs, *copied, *repo.filter_folders])

    def _write_refs(self, folder: Path) -> None:
        form = "--format=%(objectname) %(refname) %(symref)"
        packed = []
        for row in self._repo.git.output("for-each-ref", form, *_REFS).splitlines():
            oid, name, target = row.split(b" ")
            if target:
                path = folder / os.fsdecode(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"ref: " + target + b"\n")
            else:
                packed.append(b"%s %s\n" % (oid, name))
        (folder / "packed-refs").write_bytes(b"".join(packed))

    def _config(self, folder: Path) -> bytes:
        chosen = [self._with_whole_url(one) for one in self._only_here]
        if not self.with_credentials:
            chosen = settings.without_credentials(chosen)
        if self._hooks and settings.last(self.settings, "core.hookspath"):
            chosen.append(Setting("core.hookspath", str(folder / "hooks")))
        return settings.as_file([*chosen, *self._format(), *_OWN])

    def _format(self) -> list[Setting]:
        """Return the settings for its formats.

        Its refs are always files, which are quick to write and safe to read.
        """
        if (objects := self._repo.formats.objects) == "sha1":
            return [Setting("core.repositoryformatversion", "0")]
        version = Setting("core.repositoryformatversion", "1")
        return [version, Setting("extensions.objectformat", objects)]

    @cached_property
    def _only_here(self) -> list[Setting]:
        """Those that Git would not read in another folder: local ones, and conditional includes."""
        found = settings.lacking(self.settings, settings.read(Git(Path("/"))))
        return [one for one in found if not _NOT_COPIED.match(one.key)]

    def _with_whole_url(self, one: Setting) -> Setting:
        if one.key.startswith("remote.") and one.key.endswith(".url") and one.value:
            path = self._repo.git.cwd / one.value
            if ":" not in one.value and os.path.exists(path):
                return one._replace(value=str(path.resolve()))
        return one

    @cached_property
    def _hooks(self) -> Path | None:
        """The folder to copy. A relative one is the workspace's own, and an outside one is used."""
        repo, chosen = self._repo, settings.last(self.settings, "core.hookspath")
        if not chosen:
            return repo.common_dir / "hooks"
        path = Path(os.path.expanduser(chosen))
        if path.parts[:1] == (".git",):
            return repo.git.cwd / path
        is_inside = path.is_relative_to(repo.common_dir) or path.is_relative_to(repo.git.cwd)
        return path if is_inside else None


def _copy(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, shutil.Error):  # as for a dangling link
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.sample"))
