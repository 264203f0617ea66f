"""Keeping a share from uploading commits of the user's that the remote lacks.

A journal has its run's bases as parents, so pushing it sends all of their history. The check is
made as a run is first shared. From then on, its bases come from the remote.
"""

import re
import shlex
from collections.abc import Collection
from contextlib import suppress

from foundry_git.base.errors import Hint, NotFound, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import count
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.plan.candidate import ConflictMarked
from foundry_git.plan.plan import Plan
from foundry_git.plan.queue import BasePredicted, RunStacked
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs, facts_in
from foundry_git.sharing.sync import has_source


def check_run_can_go(runs: Runs, state: State, remote: Remote) -> None:
    """Raise if the run names a commit whose history holds anything but candidates of runs."""
    candidates = _candidates_around(runs, state)
    named = set[Oid]()
    for fact in facts_in(runs.lines(state), state.head.id):
        # The other side of a conflict is a candidate, or else the commit that --from handed over.
        is_conflict = isinstance(fact, ConflictMarked)
        named.update(oid for oid in fact.commits() if oid in candidates or not is_conflict)
    head = state.head
    # A candidate that has landed here, and become a base, is a commit on the user's branch.
    on_a_branch = {state.plan.sealed_base}
    if not (head.waits.parent or head.landed):
        on_a_branch.add(head.base)
    check_pushed(remote, state.plan, named, but=candidates - on_a_branch, run_id=head.id)


def check_pushed(
    remote: Remote,
    plan: Plan,
    commits: Collection[Oid],
    *,
    but: Collection[Oid] = (),
    run_id: str | None = None,
) -> None:
    """Raise unless the remote has the history of `commits`, apart from the commits in `but`."""
    repo = remote.repo
    wanted = [oid for oid in commits if repo.objects.exists(oid) and has_source(repo, oid)]

    def lacking(there: Collection[Oid]) -> list[Oid]:
        lines = "".join([*(f"{oid}\n" for oid in wanted), *(f"^{oid}\n" for oid in there)])
        flags = ("--ignore-missing", "--topo-order", "--stdin")
        listed = repo.git.text("rev-list", *flags, stdin=lines.encode())
        return [Oid(oid) for oid in listed.split() if oid not in but]

    if not wanted or not lacking(known := remote.known_branch_tips()):
        return
    listed = remote.list_refs()
    known |= set(listed.values())
    if listed and (missing := lacking(known)):  # a ref that has moved on may still hold them
        known |= remote.commits_in_common([oid for oid in wanted if oid not in but] + missing[:1])
    if missing := _without_rebased(repo, lacking(known), known):
        is_empty = not any(ref.startswith("refs/heads/") for ref in listed)
        raise _refusal(remote, plan, missing, run_id, is_empty=is_empty)


def _without_rebased(repo: Repo, commits: list[Oid], there: Collection[Oid]) -> list[Oid]:
    """Leave out each commit whose author, date, message and changed lines one `there` has too."""

    def described(*revisions: str, flags: tuple[str, ...] = ()) -> dict[Oid, bytes]:
        form = ("--ignore-missing", "--no-commit-header", "--format=%H%an %ae %at %B%x00", *flags)
        listed = repo.git.output("rev-list", *form, "--stdin", stdin="\n".join(revisions).encode())
        size = len(commits[0])
        return {Oid(row[:size].decode()): row[size:] for row in listed.split(b"\0\n")[:-1]}

    def change(commit: Oid) -> bytes:
        flags = ("--no-commit-id", "--root", "-m", "--binary", "--unified=0")
        return re.sub(rb"(?m)^(index|@@) .*", b"", repo.git.output("diff-tree", *flags, commit))

    if not (commits and there):
        return commits
    ours, theirs = described(*commits, flags=("--no-walk",)), dict[bytes, list[Oid]]()
    for oid, words in described(*there, *(f"^{oid}" for oid in commits)).items():
        theirs.setdefault(words, []).append(oid)
    return [
        oid
        for oid in commits
        if not any(change(oid) == change(twin) for twin in theirs.get(ours[oid], ()))
    ]


def _refusal(
    remote: Remote, plan: Plan, missing: list[Oid], run_id: str | None, *, is_empty: bool
) -> Usage:
    name, tip, branch = shlex.quote(remote.name), missing[0], plan.start_branch
    target = shlex.quote(f"refs/heads/{branch or 'BRANCH'}")
    hints = [Hint("if they may go there", f"git push {name} {tip}:{target}")]
    what = f"{count(len(missing), 'commit')} of yours, up to {short(tip)}"
    if is_empty:
        message = f"{remote.name} has no branch yet, so sharing would upload {what}"
        return Usage(f"{message}; nothing was shared", *hints)
    now = remote.repo.git.ask("rev-parse", "-q", "--verify", f"refs/heads/{branch}")
    if run_id and now and not remote.repo.is_ancestor(tip, Oid(now.decode().strip())):
        # The branch has been rewritten, so Git would refuse a push of its old commits.
        share = f"git foundry share {run_id} --remote {name}"
        hints = [
            Hint(f"if they were only rebased, push {branch} and try again"),
            Hint("to upload them with the run, though to no branch", f"{share} --with-unpushed"),
        ]
    elif plan.is_external:
        hints.append(Hint("or create the run while HEAD is at a commit that is there"))
    else:
        take = f"git foundry run --from {tip} --remote {name}"
        hints.append(Hint("to share only what they change", take))
        hints.append(Hint(f"or start without them, with --base {remote.name}/{branch or 'BRANCH'}"))
    message = f"sharing would upload {what}, that {remote.name} lacks; nothing was shared"
    return Usage(message, *hints)


def _candidates_around(runs: Runs, first: State) -> set[Oid]:
    """Return the candidates of the run, and of the runs that it was forked from or built on."""
    found, seen, todo = set[Oid](), {first.head.id}, [first]
    while todo:
        state = todo.pop()
        others = {state.head.start.fork_of}
        for fact in facts_in(runs.lines(state), state.head.id):
            if isinstance(fact, RunStacked | BasePredicted):
                others.add(fact.run)
            candidate = getattr(fact, "candidate", None)
            if candidate and candidate not in (getattr(fact, "base", None), state.plan.sealed_base):
                found.add(candidate)
        for name in filter(None, others - seen):
            seen.add(name)
            with suppress(NotFound):  # its candidates then count as the user's commits
                todo.append(runs.locate(name).state())
    return found
