"""A Git remote, reached through the user's own `git` so that their credentials just work."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from foundry_git.git import failpoints, locks
from foundry_git.git.command import git_environment, said
from foundry_git.git.repo import Repo
from foundry_git.model.errors import NotFound, RemoteDeclined, RemoteUnavailable, Usage
from foundry_git.model.ids import Oid
from foundry_git.model.text import did_you_mean, parse_duration

_PAUSES_S = (0.0, 0.5, 2.0)  # before each try
_DEEPEN_BY = (64, 1024, 2**31 - 1)
_LOST_RACE = re.compile(
    r"stale info|incorrect old value|cannot lock ref|failed to (update|lock)|already exists"
)
_REFUSED = re.compile(
    r"\[remote rejected\]|error: 403|Authentication failed|[Pp]ermission.*denied|not allowed"
)
_CREDENTIAL = re.compile(r"(?<=://)[^/\s]*@")


def identity_of(url: str, relative_to: Path) -> str:
    """One spelling for the SSH and HTTPS addresses of a repository, with no credential in it."""
    if "://" in url:
        parts = urlsplit(url)
        host, path = parts.hostname or "", unquote(parts.path)
    elif found := re.fullmatch(r"(?:[^/]*@)?(\[[^]]+\]|[^/:]+):(.*)", url):
        host, path = found[1].strip("[]").lower(), found[2]
    else:
        host, path = "", url
    path = path.lower() if host else str((relative_to / os.path.expanduser(path)).resolve())
    return f"{host}/" + path.strip("/").removesuffix(".git").rstrip("/")


def remote_names(repo: Repo) -> list[str]:
    return repo.git.text("remote").splitlines()


class Remote:
    def __init__(self, repo: Repo, name: str) -> None:
        self.repo, self.name = repo, name
        done = repo.git.attempt("remote", "get-url", "--push", "--all", "--", name)
        if done.returncode or name.startswith("-"):
            raise NotFound(
                f"this repository has no remote named {_CREDENTIAL.sub('', name)!r}",
                did_you_mean(name, remote_names(repo)) + "add one with: git remote add NAME URL",
            )
        urls = os.fsdecode(done.stdout).splitlines()
        if len(urls) > 1:
            raise Usage(
                f"remote {name} pushes to {len(urls)} addresses, and only one can decide for a run",
                "add a remote with one address: git remote add NAME URL",
            )
        stated = repo.settings.get(f"remote.{name}.foundryidentity")
        self.identity = stated or identity_of(urls[0], repo.git.cwd)
        self._timeout_s = parse_duration(repo.settings.get("foundry.remotetimeout", "10m"))

    def tracking(self, ref: str) -> str:
        """Where a fetched copy of `ref` is kept: out of reach of the user's `fetch --prune`."""
        rest = ref.removeprefix("refs/foundry/").removeprefix("refs/")
        return f"refs/foundry/remotes/{self.name}/{rest}"

    def list_refs(self, *patterns: str) -> dict[str, Oid]:
        listed = self._insist("ls-remote", "--refs", self.name, *patterns).stdout
        rows = (line.split("\t") for line in os.fsdecode(listed).split("\n") if line)
        return {name: Oid(oid) for oid, name in rows}

    def default_branch(self) -> str | None:
        listed = os.fsdecode(self._insist("ls-remote", "--symref", self.name, "HEAD").stdout)
        found = re.search(r"^ref: refs/heads/(.+)\tHEAD$", listed, re.MULTILINE)
        return found[1] if found else None

    def fetch(self, ref: str, *, depth: int | None = None) -> Oid | None:
        """Fetch `ref` and return its tip; None if the remote has no such ref.

        `depth` bounds what a shallow clone pulls in; a full clone stays full.
        """
        if not self.fetch_many([ref], depth=depth):
            return None
        return self.repo.refs.read(self.tracking(ref))

    def fetch_many(self, refs: Sequence[str], *, depth: int | None = None) -> bool:
        """Fetch refs, or patterns that end in `*`. False if a named ref is not there."""
        shallow = depth is not None and self.repo.shallow_commits()
        return self._fetch(refs, [f"--depth={depth}"] if shallow else [])

    def fetch_branch(self, branch: str) -> Oid | None:
        ref = f"refs/heads/{branch}"
        # A depth would cut history that the clone already has.
        known = (self.tracking(ref), f"refs/remotes/{self.name}/{branch}")
        return self.fetch(ref, depth=None if self.repo.list_refs(*known) else 16)

    def holds(self, branch: str, tip: Oid, commit: Oid) -> bool | None:
        """Whether `commit` is on the fetched `branch`, deepening a shallow clone until it shows."""
        answer = self.repo.is_ancestor(commit, tip)
        for more in _DEEPEN_BY:
            if answer is not None or not self.repo.shallow_commits():
                break
            flag = "--unshallow" if more == _DEEPEN_BY[-1] else f"--deepen={more}"
            self._fetch([f"refs/heads/{branch}"], [flag])
            answer = self.repo.is_ancestor(commit, tip)
        return answer

    def push(self, ref: str, *, expected: Oid | None, new: Oid, hooks: bool) -> Oid | None:
        """Compare-and-set `ref` there. Returns where it is: `new`, or another writer's value.

        Another's value may be built on ours, if our push landed unseen. The user's pre-push hook
        (Git LFS, a secret scanner) runs if `hooks` is set.
        """
        args = ["push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no"]
        args += [] if hooks else ["--no-verify"]
        args += [f"--force-with-lease={ref}:{expected or ''}", self.name, f"{new}:{ref}"]
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            failpoints.reach("push.before")
            done = self._run(args)
            failpoints.reach("push.after")
            if done.returncode == 0:
                return new
            complaint = _CREDENTIAL.sub("", said(done.stderr + b"\n" + done.stdout))
            unsettled = RemoteUnavailable(
                f"pushing {ref} to {self.name} failed, and may still take effect: {complaint}",
                f"check the connection (git ls-remote {self.name}), then run the command again",
            )
            try:
                actual = self.list_refs(ref).get(ref)  # a failure can hide a push that landed
            except RemoteUnavailable:
                raise unsettled from None
            if actual != expected:
                return actual
            # With status 1 and no verdict on the ref, it was the local pre-push hook.
            local_hook = hooks and done.returncode == 1 and ref.encode() not in done.stdout
            local_hook = local_hook and not re.search("fatal:|disconnect|hung up", complaint)
            if local_hook or (_REFUSED.search(complaint) and not _LOST_RACE.search(complaint)):
                who = "the pre-push hook" if local_hook else self.name
                raise RemoteDeclined(
                    f"{who} declined the push of {ref}; it was not moved: {complaint}",
                    "mend what it reports, or get the right to push there; then run this again",
                )
        raise unsettled

    def _fetch(self, refs: Sequence[str], flags: list[str]) -> bool:
        flags = [*flags, "--quiet", "--no-tags", "--no-prune", "--refmap=", "--no-write-fetch-head"]
        flags += ["--no-recurse-submodules", "--no-auto-maintenance", "--no-write-commit-graph"]
        if refs[0].startswith("refs/foundry/"):
            flags.append("--no-filter")  # or a partial clone would fetch events one at a time
        specs = "".join(f"+{ref}:{self.tracking(ref)}\n" for ref in refs).encode()
        with locks.exclusive(self.repo.locks_dir / "fetch", "fetching", timeout_s=self._timeout_s):
            self.repo.refs.clear_stale_locks(f"refs/foundry/remotes/{self.name}/")
            failpoints.reach("fetch.before")
            done = self._insist("fetch", *flags, "--stdin", self.name, stdin=specs)
            failpoints.reach("fetch.after")
        return done.returncode == 0

    def _insist(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            done = self._run(args, stdin)
            if done.returncode == 0 or b"couldn't find remote ref" in done.stderr:
                return done
        raise RemoteUnavailable(
            f"cannot read from {self.name}: {_CREDENTIAL.sub('', said(done.stderr))}",
            f"check the connection (git ls-remote {self.name}), then run the command again",
        )

    def _run(self, args: Sequence[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        # With nobody there to answer, no terminal is left for Git, ssh or a helper to ask on.
        unattended = bool(os.environ.get("CI")) or not (os.isatty(0) and os.isatty(2))
        quiet = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"} if unattended else {}
        settings = ["-c", f"remote.{self.name}.mirror=false"]
        with subprocess.Popen(
            self.repo.git.argv([*settings, *args]),
            cwd=self.repo.git.cwd,
            env=git_environment() | quiet,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=unattended,
        ) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=self._timeout_s)
            except subprocess.TimeoutExpired:
                stdout, stderr = b"", f"fatal: no answer within {self._timeout_s:g} s".encode()
            finally:
                if process.poll() is None:  # SIGTERM lets Git remove its lock files
                    with suppress(ProcessLookupError):
                        (os.killpg if unattended else os.kill)(process.pid, signal.SIGTERM)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)
