"""What has happened to a run's pull request that the run has yet to act on. This writes nothing."""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from foundry_git.base import codec
from foundry_git.base.errors import MergeUnclear
from foundry_git.base.ids import Digest, Oid, digest_of
from foundry_git.base.text import one_line, storable
from foundry_git.git.merge import replay
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.landing.merges import Landing, Merge
from foundry_git.landing.pulls import Pulls, pulls_of
from foundry_git.plan.candidate import work_to_regenerate
from foundry_git.plan.events import RunMoved
from foundry_git.plan.head import FailedCheck, KnownPull, WebAddress
from foundry_git.plan.kinds.land import (
    ReviewTaken,
    forge_of,
    has_open_pull_request,
    is_unmerged,
    takes_reviews,
)
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs, facts_in
from foundry_git.sharing.remotes import branches_of
from foundry_git.store.state import Problem

if TYPE_CHECKING:
    from foundry_git.forges.forge import Feedback, Forge, PullRequest

_MOST_CHECKS = 20


class Unopened(NamedTuple):
    """The run has a forge, and knows of no pull request there."""

    found: "PullRequest | None"  # from its branch, as after a kill


class Pushed(NamedTuple):
    """Someone else has pushed to the branch."""

    tip: Oid


class Asked(NamedTuple):
    """People who can push have asked for changes."""

    feedback: "list[Feedback]"


class Outdated(NamedTuple):
    """The branch should not be merged unless it is rebased."""

    target_tip: Oid
    why: str


#: A `KnownPull` is news if the run's record of it, or its description, is out of date.
News = Merge | Unopened | Pushed | Asked | Outdated | KnownPull


def look(
    runs: Runs, remote: Remote | None, state: State, *, may_rebase: bool, to_act: bool
) -> News | None:
    """Return the most urgent news. With `to_act`, the forge's answer is a fresh one."""
    head, known = state.head, state.head.landing.pull
    if not is_unmerged(head) or head.reserved:
        return None
    landing, pulls = Landing(runs.repo, remote, state), pulls_of(remote, state)
    if remote and not (to_act or remote.knows(landing.branch.ref)):  # one fetch for all runs
        others = (one for one in runs.open_heads() if is_unmerged(one) and remote.is_at(one.remote))
        remote.look_ahead(*branches_of(remote, map(runs.ledger.state_of, others)))
    # The branch may have been fetched before the journal, and another clone has driven the run
    # in between. Its earlier tip would then pass for someone's push, and undo that work.
    is_remembered = remote and to_act and remote.knows(landing.branch.ref)
    if remote and is_remembered and landing.branch.tip() not in (None, landing.pushed.tip):
        remote.look(landing.branch.ref, again=True)
    if pulls and known:
        pull = pulls.forge.get(known.number) if to_act else pulls.recent(known.number)
        return landing.by_forge(pull) or _on_the_forge(runs, state, landing, pulls, pull)
    if pulls and head.candidate != head.base:
        return _unopened(landing, pulls) if head.landed else None
    if merge := landing.by_git():
        return merge
    if not has_open_pull_request(state) or head.outcome:
        return None
    tip = landing.branch.tip()
    if tip and tip not in (landing.pushed.tip, landing.pushed.moved_to):
        return Pushed(tip)
    # A branch that is gone, or is no longer the run's alone, may be merged beyond recognition.
    return _outdated(landing, None) if may_rebase and tip == landing.pushed.tip else None


def _unopened(landing: Landing, pulls: Pulls) -> Unopened:
    pull = pulls.forge.find(landing.branch.name, landing.target.name)
    # One that is not open may be that of an earlier branch with this name.
    is_ours = pull and (
        pull.state == "open" or pull.head in (landing.pushed.tip, landing.branch.tip())
    )
    return Unopened(pull if is_ours else None)


def _on_the_forge(
    runs: Runs, state: State, landing: Landing, pulls: Pulls, pull: "PullRequest"
) -> News | None:
    head, known = state.head, state.head.landing.pull
    assert known is not None
    now = replace(known, url=web_address(pull.url), state=pull.state, failed_checks=())
    if pull.state != "open":
        return now if now.state != known.state else None
    tip = landing.branch.tip()
    if tip and tip not in (landing.pushed.tip, head.candidate):
        return Pushed(tip)
    if not (pull.is_quiet or (pull.stamp and pull.stamp == known.stamp)):
        if feedback := _new_feedback(runs, state, pulls, pull):
            return Asked(feedback)
        now = replace(now, stamp=pull.stamp or known.stamp)
    if not head.landed:  # the rest can wait until the run has pushed again
        return None if known.state == "open" else replace(known, state="open")
    # If it now goes to another branch, a rebase would bring the target's commits into it.
    may_rebase = tip and pull.target == landing.target.name
    if may_rebase and landing.was_emptied_by_a_rebase() and (merge := landing.by_git()):
        return merge
    if may_rebase and (outdated := _outdated(landing, (pulls.forge, pull))):
        return outdated
    if pull.head == tip:  # until the forge has seen a push, it shows the checks of the one before
        failed = sorted(pulls.failed_checks(pull))[:_MOST_CHECKS]
        checks = (
            FailedCheck(storable(one_line(name))[:200], web_address(url)) for name, url in failed
        )
        now = replace(now, failed_checks=tuple(checks))
    return now if now != known or known.described != standing(state, head.blocked_by) else None


def _new_feedback(runs: Runs, state: State, pulls: Pulls, pull: "PullRequest") -> "list[Feedback]":
    """List what is to go to the agent. While a checkpoint's request is open, that must wait."""
    head = state.head
    if head.request or not takes_reviews(state.plan):
        return []
    found = pulls.feedback(pull)
    taken = set[str]()
    for fact in facts_in(runs.ledger.lines(head.id), head.id) if found else ():
        if isinstance(fact, ReviewTaken):
            taken.add(fact.id)
        elif isinstance(fact, RunMoved):  # the new host has ids of its own
            taken.clear()
    # A review of a person's own change is for that person.
    return [
        one for one in found if one.id not in taken and (one.is_command or not head.start.is_own)
    ]


def _outdated(landing: Landing, on: "tuple[Forge, PullRequest] | None") -> Outdated | None:
    head, target, tip = landing.head, landing.target, landing.target.tip()
    if tip is None or tip == head.base:
        return None
    if work_to_regenerate(landing.state):
        return Outdated(tip, f"{target.name} has moved, and the change is generated from it")
    if why := _obstacle(landing.repo, head.base, head.candidate, tip):
        return Outdated(tip, f"{target.name} {why}")
    if on and on[0].needs_update(on[1]):
        return Outdated(tip, f"the rules of {target.name} need it up to date")
    return None


@lru_cache(maxsize=1024)  # --watch asks again and again
def _obstacle(repo: Repo, base: Oid, candidate: Oid, tip: Oid) -> str | None:
    if replay(repo, base=base, candidate=candidate, onto=tip).conflicts:
        return "has a conflict with it"
    # Merging the branch would bring back the commits that the target has dropped.
    return "no longer has its base" if repo.is_ancestor(base, tip) is False else None


def moves_a_stopped_run(news: News | None, state: State) -> bool:
    """Tell whether the news is a reason to drive a run that waits for something else."""
    head, problem = state.head, state.head.blocked_by
    assert head.landing.branch is not None
    match news:
        case Merge(doubt=doubt):
            return not (doubt and problem and problem.code == MergeUnclear.code)
        case Pushed(tip):  # taking it in may be what has stopped the run
            return bool(forge_of(state)) and not (problem and tip == head.landing.branch.moved_to)
    return isinstance(news, Asked)


def standing(state: State, problem: Problem | None) -> Digest:
    """Return a digest that changes whenever the description of the pull request should."""
    head = state.head
    steps = [(done.status, done.attempts) for done in head.steps.values()]
    return digest_of(codec.encode([head.candidate, steps, head.work.question, problem]))


def web_address(url: str) -> str:
    """Return the address, or nothing if it is not one that a page may link to."""
    try:
        return msgspec.convert(url, WebAddress)
    except msgspec.ValidationError:
        return ""
