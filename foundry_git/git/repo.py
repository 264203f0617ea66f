"""A repository: where it is, and questions about its source history.

Source history is read through `git`, which knows about shallow and partial clones. A back end is
loaded only when `objects` or `refs` is first used.
"""

import os
import re
import subprocess
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from foundry_git.base import files, limits
from foundry_git.base.errors import Hint, NotFound, RepoFormat, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.git.back_end import against_libgit2, read_formats
from foundry_git.git.changes import changes_between
from foundry_git.git.command import GIT_FLOOR, Git, failure, git_version, no_git, said

if TYPE_CHECKING:
    from foundry_git.git.back_end import BackEnd
    from foundry_git.git.objects import Objects
    from foundry_git.git.refs import Refs

#: The words that `core.sharedRepository` takes, with the permissions that each adds.
_SHARING = dict.fromkeys(("", "1", "true", "yes", "on", "group"), 0o660) | dict.fromkeys(
    ("2", "all", "world", "everybody"), 0o664
)
_WANTED_SETTINGS = (
    r"^(foundry|filter|extensions|hook|remote)\.|^core\.(filemode|hookspath|sharedrepository)$"
)
_LONGEST_REVISION = 4096
_GITS_OWN = {"foundry", "hooks", "info", "lfs", "logs", "modules", "objects", "refs", "worktrees"}


class Identity(NamedTuple):
    name: str
    email: str

    def __str__(self) -> str:
        return f"{self.name} <{self.email}>"


FOUNDRY_IDENTITY = Identity("git foundry", "foundry@invalid")


class Repo:
    def __init__(self, path: Path | str = ".", *, is_git_dir: bool = False) -> None:
        """Find the repository around `path`. Only "." heeds GIT_DIR, as `git` itself would.

        `is_git_dir` names it explicitly, as `safe.bareRepository` may require.
        """
        start = Path(path)
        if not start.is_dir():
            raise NotFound(f"{start} is not a folder", "name a folder inside a Git repository")
        from_environment = start == Path() and "GIT_DIR" in os.environ
        common, own, object_format, inside, *up = _discover(start, from_environment, is_git_dir)
        self.common_dir, self.git_dir = Path(common), Path(own)
        #: The top of the user's checkout; None in a bare repository.
        self.checkout = (start / up[0]).resolve() if inside == "true" or any(up) else None
        options = [f"--git-dir={own}"] if from_environment or not self.checkout else []
        if options and self.checkout:
            options.append(f"--work-tree={self.checkout}")
        self.git = Git(self.checkout or self.git_dir, tuple(options))

        #: `foundry.*` settings and a few of Git's, by lower-case name.
        self.settings = self._read_config()
        self.formats = read_formats(self.common_dir, object_format, self.settings)
        self.git = self.git._replace(tables=self.formats.tables)
        self.home = self.common_dir / os.path.expanduser(
            self.settings.get("foundry.home") or "foundry"
        )
        self.locks_dir = self.home / "locks"
        sharing = self.settings.get("core.sharedrepository", "umask").lower()
        #: The permissions that Git gives to files here; 0 where it leaves that to the umask.
        self.shared_bits = _SHARING.get(sharing) or _octal(sharing)
        #: Why `git` serves its objects and refs. Empty where libgit2 does.
        self.against_libgit2 = against_libgit2(
            self.formats, self.settings, is_shared=bool(self.shared_bits)
        )
        if self.shared_bits:
            files.share_folder(
                self.home,
                bits=self.shared_bits,
                exactly=sharing not in _SHARING,
                is_all_ours=self.home == self.common_dir / "foundry",
            )
        #: Told why Git is keeping the user waiting.
        self.warn: Callable[[str], None] = lambda _: None
        self._idents: dict[str, re.Match[str] | None] = {}
        #: One check asks for the same committed file many times.
        self._cached_file = lru_cache(64)(self._read_file)

    @cached_property
    def objects(self) -> "Objects":
        from foundry_git.git.objects import Objects

        back_end, damaged_dir = self._open_back_end(), self.home / "damaged"
        return Objects(self.common_dir, self.git, self.formats, back_end, damaged_dir=damaged_dir)

    def _open_back_end(self) -> "BackEnd":
        from foundry_git.git.back_end import Failed

        if not self.against_libgit2:
            from foundry_git.git.libgit2_back_end import Libgit2BackEnd

            try:
                return Libgit2BackEnd(self.common_dir)
            except Failed as cause:
                self.against_libgit2.append(str(cause))
        from foundry_git.git.process_back_end import ProcessBackEnd

        return ProcessBackEnd(self.common_dir, self.formats, self.settings)

    @cached_property
    def empty_tree(self) -> Oid:
        return self.formats.oid_of("tree", b"")

    def close(self) -> None:
        """End the `git` processes that serve it. Using it again starts new ones."""
        if "objects" in self.__dict__:
            self.objects.back_end.close()

    @cached_property
    def refs(self) -> "Refs":
        from foundry_git.git.refs import Refs, Reftable

        return (Reftable if self.formats.tables else Refs)(self.objects, self.git, self.locks_dir)

    @property
    def main_checkout(self) -> Path | None:
        """The one that holds the Git folder, if any does."""
        return self.common_dir.parent if self.common_dir.name == ".git" else None

    @cached_property
    def filter_folders(self) -> list[Path]:
        """Where filters keep their state under their own name, as git-crypt does its keys."""
        keys = (re.fullmatch(r"filter\.(\w[\w.-]*)\.\w+", key) for key in self.settings)
        found = []
        for name in sorted({key[1] for key in keys if key} - _GITS_OWN):
            folders = (self.git_dir / name, self.common_dir / name)
            found += [folder for folder in folders if folder.is_dir()][:1]
        return found

    @cached_property
    def identity(self) -> Identity:
        """The user as Git knows them, or a stand-in where Git does not."""
        return self._ident("AUTHOR")[0]

    def stamp(self, role: Literal["AUTHOR", "COMMITTER"]) -> str:
        """Return the name, address and time that `git commit` would write now."""
        who, fixed_time = self._ident(role)
        now = datetime.now().astimezone()
        return f"{who} {fixed_time or f'{int(now.timestamp())} {now:%z}'}"

    def _ident(self, role: str) -> tuple[Identity, str | None]:
        if role not in self._idents:
            answer = self.git.attempt("var", f"GIT_{role}_IDENT").stdout.decode(errors="replace")
            self._idents[role] = re.match(r"([^<>\n]+) <([^<>\n]*)> (.*)", answer)
        if found := self._idents[role]:
            fixed_time = found[3] if os.environ.get(f"GIT_{role}_DATE") else None
            return Identity(found[1], found[2]), fixed_time
        return (FOUNDRY_IDENTITY if role == "AUTHOR" else self.identity), None

    def check_git_version(self) -> None:
        if (version := git_version()) < GIT_FLOOR:
            raise RepoFormat(f"Git {'.'.join(map(str, version))} is too old", no_git().hint)

    def hooks_dir(self) -> Path:
        return Path(self.git.text("rev-parse", "--path-format=absolute", "--git-path", "hooks"))

    def config(self, name: str) -> str | None:
        value = self.git.ask("config", "--get", name)
        return None if value is None else os.fsdecode(value).removesuffix("\n")

    def find(self, revision: str, kind: str = "commit") -> Oid | None:
        """Return the object of that kind which `revision` leads to, if it is here."""
        if ":" in revision:  # after a colon, Git would take a suffix for part of the path or text
            revision = self._parse(revision)
        return Oid(revision and self._parse(f"{revision}^{{{kind}}}")) or None

    def commit(self, revision: str) -> Oid:
        if oid := self.find(revision):
            return oid
        if revision == "HEAD":
            raise NotFound(
                "this repository has no commit yet", Hint(command="git add . && git commit")
            )
        raise NotFound(f"{revision[:200]!r} is not a commit here", "check the name, or git fetch")

    def branch_of(self, revision: str) -> str | None:
        """Return the branch that `revision` names.

        That is `main` for main, origin/main, or HEAD when on it.
        """
        name = self._parse(revision, "--symbolic-full-name")
        found = re.fullmatch(r"refs/(?:heads|remotes/[^/]+)/(.+)", name)
        return found[1] if found else None

    def _parse(self, revision: str, *flags: str) -> str:
        """Return what `rev-parse` makes of a name; empty unless it names one object."""
        if not could_be_revision(revision):
            return ""
        args = ("rev-parse", "-q", "--verify", *flags, "--end-of-options", revision)
        if "@{" in revision or ":" in revision:  # Git calls a wrong name of these forms fatal
            done = self.git.attempt(*args)
            return "" if done.returncode else os.fsdecode(done.stdout).strip()
        return os.fsdecode(self.git.ask(*args) or b"").strip()

    def remote_names(self) -> list[str]:
        """List the remotes. Git is asked again only once the repository's config has changed."""
        if self._remotes[0] != self._config_version():
            self._read_config()
        return [*self._remotes[1]]

    def _read_config(self) -> dict[str, str]:
        """Return the wanted settings. Of a remote, note only the name: its URL may hold a token."""
        version, settings, remotes = self._config_version(), {}, set()
        listed = os.fsdecode(self.git.ask("config", "-z", "--get-regexp", _WANTED_SETTINGS) or b"")
        for key, _, value in (item.partition("\n") for item in listed.split("\0") if item):
            if not key.startswith("remote.") or key.endswith(".foundryidentity"):
                settings[key] = value
            if key.startswith("remote."):
                remotes.add(key.removeprefix("remote.").rpartition(".")[0])
        self._remotes = version, sorted(name for name in remotes if name and name[0] != "/")
        return settings

    def _config_version(self) -> str:
        return files.fingerprint([self.common_dir / "config", self.git_dir / "config.worktree"])

    def list_refs(self, *prefixes: str) -> dict[str, Oid]:
        listed = self.git.text("for-each-ref", "--format=%(refname) %(objectname)", *prefixes)
        pairs = (line.split(" ") for line in listed.split("\n") if line)
        return {name: Oid(oid) for name, oid in pairs}

    def read_file(self, commit: Oid, path: str, limit_bytes: int) -> bytes | None:
        """Return the regular file at `path` in `commit`, as it is stored; None if there is none."""
        return self._cached_file(commit, path, limit_bytes)

    def _read_file(self, commit: Oid, path: str, limit_bytes: int) -> bytes | None:
        done = self.git.attempt("ls-tree", "-lz", "--full-tree", commit, "--", f":(literal){path}")
        if done.returncode:
            self.commit(commit)
            raise failure("ls-tree", done.stderr)
        facts, _, name = done.stdout.partition(b"\0")[0].partition(b"\t")
        if not facts.startswith(b"100") or name != os.fsencode(os.path.normpath(path)):
            return None
        _, _, oid, size = facts.decode().split()
        if size.isdigit():
            what = f"{path} at {short(commit)}"
            limits.check_size(what, int(size), limit_bytes, "commit a smaller file")
        return self.git.output("cat-file", "blob", oid)

    def shallow_commits(self) -> set[str]:
        """Return the commits at which this clone's history is cut off."""
        try:
            return set((self.common_dir / "shallow").read_text().split())
        except FileNotFoundError:
            return set()

    @cached_property
    def was_shallow(self) -> bool:
        """Tell whether it was shallow when first asked. One fetch can make a young clone whole."""
        return bool(self.shallow_commits())

    def is_ancestor(self, ancestor: Oid, descendant: Oid) -> bool | None:
        """Tell whether `descendant` is or follows `ancestor`; None if history is missing."""
        if ancestor == descendant:
            return True
        status = self.git.attempt("merge-base", "--is-ancestor", ancestor, descendant).returncode
        if status == 0:
            return True
        walk = self.git.attempt("rev-list", descendant, f"^{ancestor}") if status == 1 else None
        if walk is None or walk.returncode:
            return None
        return False if self.shallow_commits().isdisjoint(walk.stdout.decode().split()) else None

    def changed_paths(self, old: Oid, new: Oid, *pathspecs: str) -> list[str]:
        return [one.path for one in changes_between(self.git, old, new, paths=pathspecs)]


def could_be_revision(text: str) -> bool:
    """Tell whether `text` can be given to Git as one revision. `^A` means "all but A"."""
    is_passable = len(text) <= _LONGEST_REVISION and not re.search(
        "[\0\ud800-\udc7f\udd00-\udfff]", text
    )
    return is_passable and not text.startswith("^")


def _octal(text: str) -> int:
    return int(text, 8) & 0o666 if re.fullmatch("[0-7]+", text) else 0


def _way_in(complaint: str) -> str:
    if "extension" in complaint or "repo version" in complaint:
        version = ".".join(map(str, git_version()))
        return f"a newer Git than this one ({version}) made it; put that Git first on the PATH"
    if "safe.bareRepository" in complaint:
        return "name it to Git: git --git-dir=. foundry ..., or set GIT_DIR"
    return "mend what Git reports, then try again"


def _discover(start: Path, from_environment: bool, is_git_dir: bool) -> list[str]:
    names = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR") if from_environment else ()
    git = Git(start, env={name: os.environ[name] for name in names if name in os.environ})
    if is_git_dir:
        git = git.with_config("safe.bareRepository=all")
    done: subprocess.CompletedProcess[bytes] = git.attempt(
        "rev-parse",
        "--path-format=absolute",
        "--git-common-dir",
        "--git-dir",
        "--show-object-format",
        "--is-inside-work-tree",
        "--show-cdup",
    )
    complaint = said(done.stderr)
    if "not a git repository" in complaint:
        raise Usage(
            f"{start.resolve()} is not in a Git repository",
            "cd into one, or make one with git init; to look around first: git foundry demo",
        )
    if done.returncode:
        raise RepoFormat(f"Git cannot use this repository: {complaint}", _way_in(complaint))
    lines = os.fsdecode(done.stdout).split("\n")[:-1]
    if lines[0].startswith("--"):  # an old rev-parse echoes options that it does not know
        raise RepoFormat("this Git is too old", no_git().hint)
    if lines[3] not in ("true", "false"):
        raise RepoFormat("the path of this repository holds a line break", "rename that folder")
    return lines


# What Git takes a name to mean, and which remote and branch it takes when none is named.

USUAL_BRANCHES = ("main", "master")
_HEADS = "refs/heads/"


def head_branch(repo: Repo) -> str | None:
    """Return the branch that HEAD names, even one with no commit yet."""
    target = os.fsdecode(repo.git.attempt("symbolic-ref", "-q", "HEAD").stdout).strip()
    return target.removeprefix(_HEADS) if target.startswith(_HEADS) else None


def usual_remote(repo: Repo, *, pushing: bool) -> str:
    """Return the remote that `git push`, or else `git fetch`, uses when it is given none."""
    branch = head_branch(repo)
    keys = [branch and f"branch.{branch}.pushRemote", "remote.pushDefault"] if pushing else []
    for key in filter(None, [*keys, branch and f"branch.{branch}.remote"]):
        # "." is a branch that follows another of this repository's.
        if (chosen := repo.config(key)) and chosen != ".":
            return chosen
    known = repo.remote_names()
    return known[0] if len(known) == 1 else "origin"


def home_remote(repo: Repo) -> str:
    """Return the remote that this is a clone of. It does not change with the branch that is out."""
    known = repo.remote_names()
    if "origin" in known or not known:
        return "origin"
    chosen = repo.config("clone.defaultRemoteName")
    if chosen and chosen in known:
        return chosen
    return next((name for name in known if _head_of(repo, name)), known[0])


def default_branch_name(repo: Repo, remote: str | None = None) -> str | None:
    """Return the default branch of `remote`, or of the home remote, as this clone knows it."""
    theirs = remote or home_remote(repo)
    if named := _head_of(repo, theirs):
        return named
    own = None if repo.checkout else head_branch(repo)
    likely = [name for name in (own, *USUAL_BRANCHES, repo.config("init.defaultBranch")) if name]
    prefixes = (f"refs/remotes/{theirs}/", _HEADS)
    refs = repo.list_refs(*prefixes)
    found = [[ref.removeprefix(at) for ref in refs if ref.startswith(at)] for at in prefixes]
    known = (name for name in likely if any(name in branches for branches in found))
    return next(known, None) or next((names[0] for names in found if len(names) == 1), None)


def as_branch(repo: Repo, revision: str) -> str:
    """Make an ambiguous name mean the branch and not the tag, as `git switch` does."""
    if not _is_ambiguous(repo, revision):
        return revision
    repo.warn(f"{revision} is ambiguous; taking the branch, not the tag refs/tags/{revision}")
    return _HEADS + revision


def warn_if_ambiguous(repo: Repo, revision: str) -> None:
    """Warn if a name is both a branch and a tag. As in `git log`, the tag is taken."""
    if _is_ambiguous(repo, revision):
        repo.warn(f"{revision} is ambiguous; taking the tag, not the branch {_HEADS}{revision}")


def _is_ambiguous(repo: Repo, name: str) -> bool:
    both = (_HEADS + name, f"refs/tags/{name}")
    return name != "HEAD" and could_be_revision(name) and repo.list_refs(*both).keys() >= set(both)


def _head_of(repo: Repo, remote: str) -> str | None:
    """Return the branch that a remote's HEAD names; None too if that branch has gone since."""
    prefix = f"refs/remotes/{remote}/"
    target = repo.git.text("for-each-ref", "--format=%(symref)", f"{prefix}HEAD")
    return target.removeprefix(prefix) if target.startswith(prefix) else None
