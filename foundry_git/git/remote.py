"""A Git remote, reached through the user's own `git` so that their credentials just work."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from foundry_git.git import remote_refs, settings
from foundry_git.git.addresses import identities_of, identity_of
from foundry_git.git.bounded import NO_ANSWER, has_terminal, run_bounded
from foundry_git.git.bulk import Move
from foundry_git.git.command import failure, said
from foundry_git.git.remote_refs import HEAD, HEADS, KnownRefs
from foundry_git.git.repo import Repo, default_branch_name
from foundry_git.git.stale_locks import REF_LOCKS

#: How much history a shallow clone takes with a ref that is new to it.
FIRST_DEPTH = 16
ALL_HISTORY = 2**31 - 1
_PAUSES_S = (0.0, 0.5, 2.0)  # before each try
_DEEPENINGS = ("--deepen=8", "--deepen=64", "--deepen=1024", "--unshallow")
_FETCH_FLAGS = (
    *("--quiet", "--no-tags", "--no-prune-tags", "--refmap=", "--no-write-fetch-head"),
    *("--no-recurse-submodules", "--no-auto-maintenance", "--no-write-commit-graph"),
)
#: `git fetch` is told which branch HEAD names, but shows that only in its trace of the protocol.
_HEAD_IN_TRACE = re.compile(rb"(?: HEAD symref-target| symref=HEAD):refs/heads/([^\s\\]+)\s")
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

Done = subprocess.CompletedProcess[bytes]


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

    def list_refs(self, *, only_branches: bool = False) -> dict[str, Oid]:
        """List its refs without fetching them. A forge may have thousands, so prefer `look`."""
        flags = ["--refs", "--heads"] if only_branches else ["--refs"]
        output = os.fsdecode(self._insist("ls-remote", *flags, self._source).stdout)
        rows = (line.split("\t") for line in output.split("\n") if line)
        return {name: Oid(oid) for oid, name in rows}

    @property
    def _known(self) -> KnownRefs:
        return remote_refs.known_refs((self.repo.common_dir, self.name, self._urls[0]))

    @property
    def takes_atomic_pushes(self) -> bool:
        """False once it has refused one."""
        return self._known.takes_atomic_pushes

    def knows(self, pattern: str) -> bool:
        """Tell whether `look` would answer with no connection."""
        return self._known.knows(pattern)

    def look(
        self, *patterns: str, depth: int | None = None, again: bool = False, optional: bool = False
    ) -> dict[str, Oid]:
        """Fetch the refs that match, in one connection at most, and return their tips.

        What the command has learnt already is not asked `again`. `depth` is for a shallow clone; a
        full one stays full. An `optional` question gets one short try.
        """
        known = self._known
        again = again or bool(depth and self.repo.shallow_commits())
        with known.lock:
            asked = [pattern for pattern in patterns if again or not known.knows(pattern)]
            if any(map(remote_refs.is_branch, asked)):  # the others will be wanted again too
                asked += [branch for branch in known.branches() if not known.knows(branch)]
            if asked:
                self._download(known, remote_refs.fewest(asked), depth, optional=optional)
            return known.tips(patterns)

    def look_ahead(self, *patterns: str) -> None:
        """Fetch together what the command will ask for, if it remembers answers at all."""
        if remote_refs.is_remembering():
            self.look(*patterns)

    def usual_refs(self) -> list[str]:
        """Return what to `look` at, so that the default branch needs no connection of its own."""
        likely = default_branch_name(self.repo, self.name) or "main"
        return [HEAD, HEADS + likely]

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
        known = self._known
        with known.lock:
            if not known.knows(HEAD):
                self._download(known, [*{*self.usual_refs(), *known.branches()}], None)
            return known.default_branch

    def fetch(self, ref: str, *, depth: int | None = None) -> Oid | None:
        """Fetch `ref` and return its tip; None if the remote has no such ref."""
        return self.look(ref, depth=depth).get(ref)

    def fetch_commits(self, commits: Iterable[Oid], *, depth: int | None = None) -> bool:
        """Fetch them by id, with no ref. False if that fails: not every server allows it."""
        specs = "".join(f"{oid}\n" for oid in commits).encode()
        flags = [*_FETCH_FLAGS, "--no-filter", *([f"--depth={depth}"] if depth else [])]
        with self._fetching(may_cut=bool(depth)):
            return not self._run(["fetch", *flags, "--stdin", self._source], specs).returncode

    def fetch_branch(self, branch: str) -> Oid | None:
        return self.fetch(HEADS + branch)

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
            self._fetch([HEADS + branch], [flag])
            yield

    def push(
        self, ref: str, *, expected: Oid | None, new: Oid, hooks: bool, has_source: bool = False
    ) -> Oid | None:
        """Compare-and-set `ref` there. Returns where it is: `new`, or another writer's value.

        Another's value may be built on ours, if our push landed unseen. The user's pre-push hook
        (Git LFS, a secret scanner) runs first if `hooks` is set.
        """
        move = Move(expected, new)
        if hooks and not self.passes_hook(ref, move):
            return self.fetch(ref)
        return self._push({ref: move}, may_negotiate=expected is None and (hooks or has_source))[
            ref
        ]

    def passes_hook(self, ref: str, move: Move) -> bool:
        """Run the user's pre-push hook, and raise its refusal. False if the ref has moved on."""
        if (objection := self.ask_hook(ref, move)) is None:
            return True
        # A hook that talks to the remote also fails when that is away, or has moved on.
        if self.look(ref, again=True).get(ref) == move.expected:
            raise objection
        return False

    def push_atomically(self, moves: dict[str, Move]) -> bool:
        """Try once to make all the moves in one transaction, with no hook.

        After False, none or all have happened. Pushing each by itself then shows which, and why.
        """
        if not self.takes_atomic_pushes:
            return False
        done = self._push_once(moves, atomic=True)
        if done.stderr.startswith(NO_ANSWER):
            raise self._unsettled(moves, said(done.stderr))
        self._known.takes_atomic_pushes = b"does not support --atomic" not in done.stderr
        return done.returncode == 0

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
            if together and len(some) > 1 and self.push_atomically(some):
                found |= {ref: move.new for ref, move in some.items()}
            else:
                found |= self._push(some)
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

    def _push_once(
        self, moves: dict[str, Move], *, atomic: bool = False, may_negotiate: bool = False
    ) -> Done:
        known = self._known
        # Git takes a tip that it has not fetched for no common history, and would send all of ours.
        # Negotiating costs a connection, so it is left out once a branch has been fetched.
        negotiates = may_negotiate and not known.tips(known.branches())
        flags = ["-c", "push.negotiate=true"] if negotiates else []
        flags += ["push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no"]
        flags += ["--atomic", "--no-verify"] if atomic else ["--no-verify"]
        flags += [f"--force-with-lease={ref}:{old or ''}" for ref, (old, _) in moves.items()]
        target = self.name if self._address is None else _PUSH_ADDRESS
        specs = (f"{new or ''}:{ref}" for ref, (_, new) in moves.items())
        with known.lock:
            failpoints.reach("push.before")
            done = self._run([*flags, target, *specs])
            failpoints.reach("push.after")
            if done.returncode:
                known.forget()
            else:
                known.learn(moves, {ref: new for ref, (_, new) in moves.items() if new})
        return done

    def _push(
        self, moves: dict[str, Move], *, may_negotiate: bool = False
    ) -> dict[str, Oid | None]:
        found: dict[str, Oid | None] = {}
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            done = self._push_once(moves, may_negotiate=may_negotiate)
            if done.returncode == 0:
                return found | {ref: move.new for ref, move in moves.items()}
            # What came before this warning is about the negotiation, which is optional.
            stderr = done.stderr.rpartition(b"proceeding anyway with push")[2]
            complaint = _CREDENTIAL.sub("", said(stderr + b"\n" + done.stdout))
            self._check_object_format(complaint)
            try:
                # A failure can hide a push that landed.
                there = self.look(*moves, again=True)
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

    def _download(
        self, known: KnownRefs, patterns: list[str], depth: int | None, *, optional: bool = False
    ) -> None:
        """Fetch the refs that match, and note them in `known`."""
        flags = []
        if self.repo.shallow_commits() and (depth or not all(map(self._has_copy, patterns))):
            flags = [f"--depth={depth or FIRST_DEPTH}"]
        with tempfile.NamedTemporaryFile() as trace:
            env = {"GIT_TRACE_PACKET": trace.name} if HEAD in patterns else {}
            tips = self._fetch(patterns, flags, env, optional=optional)
            named = _HEAD_IN_TRACE.search(trace.read())
        if HEAD in patterns:
            name = os.fsdecode(named[1]) if named else None
            known.default_branch = name or (self._asked_head() if HEAD in tips else None)
        known.learn(patterns, tips)

    def _has_copy(self, pattern: str) -> bool:
        """Tell whether a plain fetch has an earlier copy to build on, and so brings only news."""
        own = pattern.replace(HEADS, f"refs/remotes/{self.name}/", 1)
        return not pattern.endswith("*") and bool(self.repo.list_refs(self.tracking(pattern), own))

    def _asked_head(self) -> str | None:
        """Ask for the default branch where no trace names it, as with some remote helpers."""
        output = self._insist("ls-remote", "--symref", self._source, HEAD).stdout
        found = re.search(r"(?m)^ref: refs/heads/(.+)\tHEAD$", os.fsdecode(output))
        return found[1] if found else None

    def _fetch(
        self,
        patterns: Collection[str],
        flags: list[str],
        env: Mapping[str, str] = {},
        *,
        optional: bool = False,
    ) -> dict[str, Oid]:
        """Make the tracking refs of those patterns match the remote, and return them.

        Unlike `ls-remote`, a fetch has the server list only the refs that are asked for.
        """
        may_cut = any(flag.startswith("--depth=") for flag in flags)
        flags = [*flags, *_FETCH_FLAGS, "--prune"]
        if not all(map(remote_refs.is_branch, patterns)):
            flags.append("--no-filter")  # or a partial clone would fetch events one at a time
        starts = {self.tracking(start): start for start in (p.rstrip("*") for p in patterns)}
        specs = [f"+{start}*:{copy}*\n" for copy, start in starts.items()]
        specs += [f"^{glob}\n" for glob in remote_refs.longer_names(patterns)]
        args = ("fetch", *flags, "--stdin", self._source)
        with self._fetching(may_cut=may_cut):
            self._insist(*args, stdin=os.fsencode("".join(specs)), env=env, optional=optional)
            copies = self.repo.list_refs(*starts)
        found = {starts[copy]: tip for copy, tip in copies.items() if copy in starts}
        for copy, start in starts.items():
            inside = (ref for ref in copies if ref.startswith(copy)) if start.endswith("/") else ()
            found |= {start + ref.removeprefix(copy): copies[ref] for ref in inside}
        return found

    @contextmanager
    def _fetching(self, *, may_cut: bool) -> Iterator[None]:
        with locks.exclusive(self.repo.locks_dir / "fetch", "fetching", timeout_s=self.timeout_s):
            self.repo.refs.clear_stale_locks(f"refs/foundry/remotes/{self.name}/")
            failpoints.reach("fetch.before")
            with history_kept(self.repo) if may_cut else nullcontext():
                yield
            failpoints.reach("fetch.after")

    def _insist(
        self, *args: str, stdin: bytes = b"", env: Mapping[str, str] = {}, optional: bool = False
    ) -> Done:
        has_depth = any(arg.startswith("--depth=") for arg in args)
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            done = self._run(args, stdin, env, optional=optional)
            # With a depth, a fetch that matches no ref exits with 1, and says nothing.
            if done.returncode == 0 or (has_depth and (done.returncode, done.stderr) == (1, b"")):
                return done
            self._check_object_format(said(done.stderr))
            if optional or done.stderr.startswith(NO_ANSWER):
                break
        if locked := _LOCKED_HERE.search(os.fsdecode(done.stderr)):
            raise StoreBusy(
                f"another Git process has locked {locked[1]}, so nothing was fetched",
                f"try again; if no Git process is running, remove {locked[1]}",
            )
        raise RemoteUnavailable(
            f"cannot read from {self.name}: {_CREDENTIAL.sub('', said(done.stderr))}",
            self._connection_hint,
        )

    def _run(
        self,
        args: Sequence[str],
        stdin: bytes = b"",
        env: Mapping[str, str] = {},
        *,
        optional: bool = False,
    ) -> Done:
        """Back off while the forge limits the rate. A compare-and-set is safe to send again."""
        if optional:
            return self._run_once(args, stdin, env, min(self.timeout_s, _OPTIONAL_TIMEOUT_S))
        for pause_s in (*_BACKOFF_S, None):
            time.sleep(max(0.0, _resting_until.get(self.identity, 0.0) - time.monotonic()))
            done = self._run_once(args, stdin, env, self.timeout_s)
            if done.returncode == 0 or not _RATE_LIMITED.search(done.stderr):
                return done
            if pause_s:
                self.repo.warn(f"{self.name} limits the rate of requests; waiting {pause_s:g} s")
                _resting_until[self.identity] = time.monotonic() + pause_s
        raise RemoteUnavailable(
            f"{self.name} goes on limiting the rate: {_CREDENTIAL.sub('', said(done.stderr))}",
            "wait some minutes, then run the command again",
        )

    def _run_once(
        self, args: Sequence[str], stdin: bytes, env: Mapping[str, str], timeout_s: float
    ) -> Done:
        """Run it so that a kill leaves none of its locks here for good."""
        unattended = not has_terminal()
        if unattended:
            env = {**env, "GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}
        if _PUSH_ADDRESS in args:
            rule = [(f"url.{self._urls[0]}.insteadOf", _PUSH_ADDRESS)]
            env = {**env, **settings.as_variables(rule)}
        git = self.repo.git._replace(env=env).with_config(f"remote.{self.name}.mirror=false")
        own = ["shallow.lock", f"{self.tracking('')}**/*.lock"]
        if args[0] != "fetch":  # a push of a branch moves the user's tracking ref
            own = [f"refs/remotes/{self.name}/**/*.lock"]
        with self.repo.refs.stale_locks.watching(*REF_LOCKS, *own) as watched:
            done = run_bounded(git, args, stdin, timeout_s=timeout_s, unattended=unattended)
            is_late = done.stderr.startswith(NO_ANSWER)
            watched.was_killed = is_late or not 0 <= done.returncode <= 129
        if is_late:
            done.stderr += b" (foundry.remoteTimeout)"
        return done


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
