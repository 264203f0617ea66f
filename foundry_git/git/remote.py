"""A Git remote, reached through the user's own `git` so that their credentials just work."""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import (
    ConfigInvalid,
    Hint,
    NotFound,
    RemoteDeclined,
    RemoteUnavailable,
    StoreBusy,
    Usage,
)
from foundry_git.base.ids import Oid
from foundry_git.base.text import did_you_mean, parse_duration, some_of
from foundry_git.git import settings
from foundry_git.git.addresses import identities_of, identity_of
from foundry_git.git.bounded import NO_ANSWER, has_terminal, run_bounded
from foundry_git.git.bulk import Move
from foundry_git.git.command import failure, said
from foundry_git.git.ref_storage import REF_LOCKS
from foundry_git.git.repo import Repo

_PAUSES_S = (0.0, 0.5, 2.0)  # before each try
_DEEPENINGS = ("--deepen=8", "--deepen=64", "--deepen=1024", "--unshallow")
_FETCH_FLAGS = (
    *("--quiet", "--no-tags", "--no-prune", "--refmap=", "--no-write-fetch-head"),
    *("--no-recurse-submodules", "--no-auto-maintenance", "--no-write-commit-graph"),
)
_LOST_RACE = re.compile(
    r"stale info|incorrect old value|cannot lock ref|failed to (update|lock)|already exists"
)
_REFUSED = re.compile(
    r"\[remote rejected\]|error: 403|Authentication failed|[Pp]ermission.*denied|not allowed"
    r"|could not read (Username|Password)"
)
_OTHER_FORMAT = re.compile(r"mismatched algorithms|not support this repository's hash algorithm")
_RATE_LIMITED = re.compile(
    rb"(?im)(?:returned error:|HTTP) 429|^remote:.*(?:rate limit|too many requests)"
)
_BACKOFF_S = (2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
#: By remote: when it may be asked again, after it has limited the rate. Every thread heeds this.
_resting_until: dict[str, float] = {}
_CREDENTIAL = re.compile(r"(?<=://)\S*@")
#: A stand-in for the address that pushes go to. Git would apply `insteadOf` to that one again.
_PUSH_ADDRESS = "foundry-push-address:"
_REFS_AT_ONCE = 100
#: For a question that can go unanswered. It leaves time to type a passphrase.
_OPTIONAL_TIMEOUT_S = 30.0
_LOCKED_HERE = re.compile(r"(?m)^(?:fatal|error): .*Unable to create '(.*\.lock)': File exists")
#: Of the arguments that name the refs of one push. macOS allows a command 1 MiB.
_PUSH_BYTES = 640 * 1024


def named_remote(repo: Repo, name: str | None) -> "Remote | None":
    return None if name is None else Remote(repo, name)


def usable_remotes(repo: Repo) -> Iterator["Remote"]:
    """Yield the remotes that could decide for a run, origin first."""
    for name in sorted(repo.remote_names(), key="origin".__ne__):
        with suppress(Usage):
            yield Remote(repo, name)


def remote_at(repo: Repo, address: str) -> "Remote | None":
    """Find this clone's remote at that address, however either is spelled."""
    wanted = Remote(repo, "", address=address).identities
    return next((one for one in usable_remotes(repo) if any(map(one.is_at, wanted))), None)


class Remote:
    """The repository that `git push NAME` writes to. It is read there too."""

    def __init__(self, repo: Repo, name: str, *, address: str | None = None) -> None:
        """Find the remote.

        With `address`, it need not be one of the clone's, and `name` is only a label.
        """
        self.repo, self.name, self._address = repo, name, address
        if address is None:
            self._urls = _push_urls(repo, name)
        else:
            self._urls = [repo.git.text("ls-remote", "--get-url", "--", address)]
        if len({identity_of(url, repo.git.cwd) for url in self._urls}) > 1:
            raise Usage(
                f"remote {name} pushes to {len(self._urls)} addresses, "
                "and only one can decide for a run",
                Hint("add a remote with one address", "git remote add NAME URL"),
            )
        self._stated = repo.settings.get(f"remote.{name}.foundryidentity", "")
        self.timeout_s = _timeout_s(repo)

    @cached_property
    def identities(self) -> tuple[str, ...]:
        if "://" in self._stated or "@" in self._stated:  # an address may hold a credential
            return (identity_of(self._stated, self.repo.git.cwd),)
        return (self._stated,) if self._stated else identities_of(self.repo, self._urls[0])

    @property
    def identity(self) -> str:
        """What a run that is shared here records."""
        return self.identities[0]

    def is_at(self, identity: str | None) -> bool:
        return identity in self.identities

    @cached_property
    def _source(self) -> str:
        """What to read from. A mirror that lags would hide what has been pushed."""
        if self._address is not None:
            return _PUSH_ADDRESS
        url = self.repo.git.text("remote", "get-url", "--", self.name)
        is_same = self._stated or url in self._urls
        if is_same or any(map(self.is_at, identities_of(self.repo, url))):
            return self.name
        return _PUSH_ADDRESS

    def tracking(self, ref: str) -> str:
        """Return where a fetched copy of `ref` is kept.

        The user's `fetch --prune` does not reach it.
        """
        rest = ref.removeprefix("refs/foundry/").removeprefix("refs/")
        return f"refs/foundry/remotes/{self.name}/{rest}"

    def list_refs(self, *patterns: str) -> dict[str, Oid]:
        return _listed(self._insist("ls-remote", "--refs", self._source, *patterns).stdout)

    def list_refs_at_once(self, *patterns: str) -> dict[str, Oid]:
        """Do as `list_refs` does, with one short try."""
        timeout_s = min(self.timeout_s, _OPTIONAL_TIMEOUT_S)
        done = self._run_once(["ls-remote", "--refs", self._source, *patterns], b"", timeout_s)
        if done.returncode:
            raise self._unreadable(done)
        return _listed(done.stdout)

    def known_branch_tips(self) -> set[Oid]:
        """Return where its branches were when this clone last looked. This makes no connection."""
        prefixes = [self.tracking("refs/heads/")]
        if self._source == self.name:  # or the user's tracking refs are those of a mirror
            prefixes.append(f"refs/remotes/{self.name}/")
        return set(self.repo.list_refs(*prefixes).values())

    def commits_in_common(self, tips: Iterable[Oid]) -> set[Oid]:
        """Ask which of these commits and their ancestors it has. Not every server answers."""
        flags = (f"--negotiation-tip={oid}" for oid in tips)
        done = self._run(["fetch", "--negotiate-only", *flags, self._source])
        return set() if done.returncode else set(map(Oid, done.stdout.decode().split()))

    def default_branch(self) -> str | None:
        return self.default_branch_and_refs()[0]

    def default_branch_and_refs(self, *patterns: str) -> tuple[str | None, dict[str, Oid]]:
        """Return the default branch's name and the refs that match, from one connection."""
        output = self._insist("ls-remote", "--symref", self._source, "HEAD", *patterns).stdout
        found = re.search(r"(?m)^ref: refs/heads/(.+)\tHEAD$", os.fsdecode(output))
        refs = {ref: tip for ref, tip in _listed(output).items() if not ref.endswith("^{}")}
        return found[1] if found else None, refs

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

    def fetch_commits(self, commits: Iterable[Oid], *, depth: int | None = None) -> bool:
        """Fetch them by id, with no ref. False if that fails: not every server allows it."""
        specs = "".join(f"{oid}\n" for oid in commits).encode()
        flags = [*_FETCH_FLAGS, "--no-filter", *([f"--depth={depth}"] if depth else [])]
        with self._fetching(may_cut=bool(depth)):
            return not self._run(["fetch", *flags, "--stdin", self._source], specs).returncode

    def fetch_branch(self, branch: str) -> Oid | None:
        ref = f"refs/heads/{branch}"
        # With an earlier copy to build on, a plain fetch brings only what is new.
        known = (self.tracking(ref), f"refs/remotes/{self.name}/{branch}")
        return self.fetch(ref, depth=None if self.repo.list_refs(*known) else 16)

    def holds(self, branch: str, tip: Oid, commit: Oid) -> bool | None:
        """Tell whether `commit` is on the fetched `branch`.

        A shallow clone is deepened until that shows.
        """
        answers = (self.repo.is_ancestor(commit, tip) for _ in self.deepening(branch))
        return next((answer for answer in answers if answer is not None), None)

    def deepening(self, branch: str) -> Iterator[None]:
        """Yield at once, then each time that a shallow clone has more of `branch`."""
        yield
        for flag in _DEEPENINGS:
            if not self.repo.shallow_commits():
                return
            self._fetch([f"refs/heads/{branch}"], [flag])
            yield

    def push(self, ref: str, *, expected: Oid | None, new: Oid, hooks: bool) -> Oid | None:
        """Compare-and-set `ref` there. Returns where it is: `new`, or another writer's value.

        Another's value may be built on ours, if our push landed unseen. The user's pre-push hook
        (Git LFS, a secret scanner) runs first if `hooks` is set.
        """
        if hooks and (objection := self.ask_hook(ref, Move(expected, new))):
            # A hook that talks to the remote also fails when that is away, or has moved on.
            if (actual := self.list_refs(ref).get(ref)) != expected:
                return actual
            raise objection
        # Git takes a tip that it has not fetched for no common history, and sends all of ours.
        return self._push({ref: Move(expected, new)}, negotiate=hooks and expected is None)[ref]

    def push_many(
        self, moves: Mapping[str, Move], *, together: bool = False
    ) -> dict[str, Oid | None]:
        """Push many refs with no hook, in few requests. Each wins or loses by itself.

        `together` is for moves that send no history. Thousands then go in one transaction, which
        spares the server from writing its packed refs again for each.
        """
        items, found = list(moves.items()), dict[str, Oid | None]()
        each_bytes = 2 * (max(map(len, moves), default=0) + len(self.repo.formats.no_oid) + 20)
        most = _PUSH_BYTES // each_bytes if together else _REFS_AT_ONCE
        for start in range(0, len(items), most):
            some = dict(items[start : start + most])
            found |= self._push(some, negotiate=False, atomic=together and len(some) > 1)
        return found

    def ask_hook(self, ref: str, move: Move) -> RemoteDeclined | None:
        """Run the user's pre-push hook for that push, and return its refusal, if any."""
        from foundry_git.git import push_hook

        assert move.new is not None
        repo, url = self.repo, self._urls[0]
        name = self.name if self._address is None else url
        done = push_hook.run(
            repo, name, url, ref, old=move.expected, new=move.new, timeout_s=self.timeout_s
        )
        if done is None or done.returncode == 0:
            return None
        complaint = _CREDENTIAL.sub("", said(done.stdout + b"\n" + done.stderr))
        return RemoteDeclined(
            f"the pre-push hook declined the push of {ref}; it was not moved: {complaint}",
            "mend what it reports, then run this again; it sees a copy of HEAD, not your edits",
        )

    def _push(
        self, moves: dict[str, Move], *, negotiate: bool, atomic: bool = False
    ) -> dict[str, Oid | None]:
        flags = ["-c", "push.negotiate=true"] if negotiate else []
        flags += ["push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no"]
        target = self.name if self._address is None else _PUSH_ADDRESS
        found: dict[str, Oid | None] = {}
        for pause_s in (0.0, *_PAUSES_S) if atomic else _PAUSES_S:
            time.sleep(pause_s)
            leases = (f"--force-with-lease={ref}:{old or ''}" for ref, (old, _) in moves.items())
            specs = (f"{new or ''}:{ref}" for ref, (_, new) in moves.items())
            failpoints.reach("push.before")
            together = ["--atomic"] if atomic else []
            done = self._run([*flags, *together, "--no-verify", *leases, target, *specs])
            atomic = False  # one lost race fails them all, and not every server can do it
            failpoints.reach("push.after")
            if done.returncode == 0:
                return found | {ref: move.new for ref, move in moves.items()}
            # What came before this warning is about the negotiation, which is optional.
            stderr = done.stderr.rpartition(b"proceeding anyway with push")[2]
            complaint = _CREDENTIAL.sub("", said(stderr + b"\n" + done.stdout))
            self._check_object_format(complaint)
            try:
                # A failure can hide a push that landed.
                there = self.list_refs(*(moves if len(moves) <= _REFS_AT_ONCE else ()))
            except RemoteUnavailable:
                raise self._unsettled(moves, complaint) from None
            found |= {ref: there.get(ref) for ref in moves}
            moves = {ref: move for ref, move in moves.items() if found[ref] == move.expected}
            if not moves:
                return found
            is_refused = _REFUSED.search(complaint) and not _LOST_RACE.search(complaint)
            if is_refused or stderr.startswith(NO_ANSWER):
                break
        # A lock error that outlasts the retries is no race: say, `a/b` beside a branch `a`.
        if not _REFUSED.search(complaint):
            raise self._unsettled(moves, complaint)
        raise RemoteDeclined(
            f"{self.name} declined the push of {some_of(list(moves))}; it was not moved: "
            + complaint,
            "mend what it reports, or get the right to push there; then run this again",
        )

    def _unsettled(self, moves: dict[str, Move], complaint: str) -> RemoteUnavailable:
        return RemoteUnavailable(
            f"pushing {some_of(list(moves))} to {self.name} failed, and may still take effect: "
            + complaint,
            self._connection_hint,
        )

    @property
    def _connection_hint(self) -> str:
        where = self.name if self._source == self.name else _CREDENTIAL.sub("", self._urls[0])
        return f"check the connection (git ls-remote {where}), then run the command again"

    def _check_object_format(self, complaint: str) -> None:
        if _OTHER_FORMAT.search(complaint):
            ours = self.repo.git.text("rev-parse", "--show-object-format")
            raise RemoteDeclined(
                f"this repository has {ours} objects and {self.name} has another kind, "
                "so Git can send nothing between them",
                Hint("use a remote that was made with", f"git init --bare --object-format={ours}"),
            )

    def _fetch(self, refs: Sequence[str], flags: list[str]) -> bool:
        may_cut = any(flag.startswith("--depth=") for flag in flags)
        flags = [*flags, *_FETCH_FLAGS]
        if refs[0].startswith("refs/foundry/"):
            flags.append("--no-filter")  # or a partial clone would fetch events one at a time
        specs = "".join(f"+{ref}:{self.tracking(ref)}\n" for ref in refs).encode()
        with self._fetching(may_cut=may_cut):
            done = self._insist("fetch", *flags, "--stdin", self._source, stdin=specs)
        return done.returncode == 0

    @contextmanager
    def _fetching(self, *, may_cut: bool) -> Iterator[None]:
        with locks.exclusive(self.repo.locks_dir / "fetch", "fetching", timeout_s=self.timeout_s):
            self.repo.refs.clear_stale_locks(f"refs/foundry/remotes/{self.name}/")
            failpoints.reach("fetch.before")
            with history_kept(self.repo) if may_cut else nullcontext():
                yield
            failpoints.reach("fetch.after")

    def _insist(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            done = self._run(args, stdin)
            if done.returncode == 0 or b"couldn't find remote ref" in done.stderr:
                return done
            self._check_object_format(said(done.stderr))
            if done.stderr.startswith(NO_ANSWER):
                break
        if locked := _LOCKED_HERE.search(os.fsdecode(done.stderr)):
            raise StoreBusy(
                f"another Git process has locked {locked[1]}, so nothing was fetched",
                f"try again; if no Git process is running, remove {locked[1]}",
            )
        raise self._unreadable(done)

    def _unreadable(self, done: subprocess.CompletedProcess[bytes]) -> RemoteUnavailable:
        return RemoteUnavailable(
            f"cannot read from {self.name}: {_CREDENTIAL.sub('', said(done.stderr))}",
            self._connection_hint,
        )

    def _run(self, args: Sequence[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Back off while the forge limits the rate. A compare-and-set is safe to send again."""
        for pause_s in (*_BACKOFF_S, None):
            time.sleep(max(0.0, _resting_until.get(self.identity, 0.0) - time.monotonic()))
            done = self._run_watched(args, stdin)
            if done.returncode == 0 or not _RATE_LIMITED.search(done.stderr):
                return done
            if pause_s:
                self.repo.warn(f"{self.name} limits the rate of requests; waiting {pause_s:g} s")
                _resting_until[self.identity] = time.monotonic() + pause_s
        raise RemoteUnavailable(
            f"{self.name} goes on limiting the rate: {_CREDENTIAL.sub('', said(done.stderr))}",
            "wait some minutes, then run the command again",
        )

    def _run_watched(self, args: Sequence[str], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
        """Run it so that a kill leaves none of its locks here for good."""
        if args[0] == "ls-remote":
            return self._run_once(args, stdin, self.timeout_s)
        own = ["shallow.lock", f"{self.tracking('')}**/*.lock"]
        if args[0] != "fetch":  # a push of a branch moves the user's tracking ref
            own = [f"refs/remotes/{self.name}/**/*.lock"]
        with self.repo.refs.stale_locks.watching(*REF_LOCKS, *own) as git:
            done = self._run_once(args, stdin, self.timeout_s)
            git.was_killed = not 0 <= done.returncode <= 129 or done.stderr.startswith(NO_ANSWER)
        return done

    def _run_once(
        self, args: Sequence[str], stdin: bytes, timeout_s: float
    ) -> subprocess.CompletedProcess[bytes]:
        unattended = not has_terminal()
        quiet = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"} if unattended else {}
        git = self.repo.git._replace(env=quiet).with_config(f"remote.{self.name}.mirror=false")
        if _PUSH_ADDRESS in args:
            rule = settings.as_variables([(f"url.{self._urls[0]}.insteadOf", _PUSH_ADDRESS)])
            git = git._replace(env=quiet | rule)
        done = run_bounded(git, args, stdin, timeout_s=timeout_s, unattended=unattended)
        if done.stderr.startswith(NO_ANSWER):
            done.stderr += b" (foundry.remoteTimeout)"
        return done


def _listed(output: bytes) -> dict[str, Oid]:
    rows = (line.split("\t") for line in os.fsdecode(output).split("\n") if line)
    return {name: Oid(oid) for oid, name in rows}


def _timeout_s(repo: Repo) -> float:
    try:
        if timeout_s := parse_duration(repo.settings.get("foundry.remotetimeout", "10m")):
            return timeout_s
        why = "it must be above zero"
    except Usage as cause:
        why = cause.message
    raise ConfigInvalid(
        f"foundry.remoteTimeout: {why}", Hint(command="git config foundry.remoteTimeout 10m")
    )


def _push_urls(repo: Repo, name: str) -> list[str]:
    """List a remote's addresses for pushing, after `pushurl`, `insteadOf` and `pushInsteadOf`."""
    done = repo.git.attempt("remote", "get-url", "--push", "--all", "--", name)
    if done.returncode not in (0, 2):  # 2: no such remote
        raise failure("remote", done.stderr)
    if done.returncode or name.startswith("-"):
        raise NotFound(
            f"this repository has no remote named {_CREDENTIAL.sub('', name)!r}",
            did_you_mean(name, repo.remote_names()) + "add one with: git remote add NAME URL",
        )
    return os.fsdecode(done.stdout).splitlines()


@contextmanager
def history_kept(repo: Repo) -> Iterator[None]:
    """Undo the cuts that a fetch makes in history which the clone had already.

    A depth counts from the fetched tip, and a journal's extra parents lead into the user's
    branches: Git would cut a clone of depth 50 down to a dozen commits.
    """
    # A damaged ref fails this, and the fetch may be its repair. Less history is never wrong.
    listed = repo.git.attempt("rev-list", "--all").stdout.decode().split()
    whole = set(listed) - repo.shallow_commits()
    try:
        yield
    finally:
        if not whole.isdisjoint(repo.shallow_commits()):
            with repo.refs.stale_locks.watching("shallow.lock"):
                _uncut(repo, whole)


def _uncut(repo: Repo, commits: set[str]) -> None:
    path, lock = repo.common_dir / "shallow", repo.common_dir / "shallow.lock"
    try:
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return  # the user's own fetch is setting the depth; less history is never wrong
    try:
        with open(descriptor, "w") as file:
            left = sorted(repo.shallow_commits() - commits)
            file.writelines(f"{oid}\n" for oid in left)
        files.sync(lock)
        if left:
            lock.replace(path)
            return
        path.unlink(missing_ok=True)  # even an empty file makes a clone shallow
    except BaseException:
        lock.unlink(missing_ok=True)
        raise
    lock.unlink()
