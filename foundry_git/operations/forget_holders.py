"""What a run holds, and which other runs would keep some of that after it is forgotten."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from foundry_git.git.repo import Repo
from foundry_git.lineage.archive_entry import History
from foundry_git.model.ids import Oid
from foundry_git.operations.archive_survey import Copy
from foundry_git.store.archive import known_shards

_QUOTED_OID = re.compile(rb'"([0-9a-f]{40,64})"')


@dataclass
class Holdings:
    #: Its story, logs, outputs and candidates. Its bases and its profile are the branch's.
    objects: set[Oid] = field(default_factory=set)
    landed: set[Oid] = field(default_factory=set)
    artifacts: set[str] = field(default_factory=set)


def holdings_of(histories: Iterable[History]) -> Holdings:
    found = Holdings()
    for history in histories:
        for event, state in history:
            head, named = state.head, event.fact.attachments()
            found.objects |= {named[name] for name in named.keys() - {"plan.json", "profiles.toml"}}
            if head.tree and head.candidate != head.base:
                found.objects |= {head.candidate, head.tree}
                found.landed |= {head.candidate} if head.landed else set()
            if link := getattr(event.fact, "revision", None):
                found.artifacts.add(link.name)
    return found


def other_holders(repo: Repo, run_id: str, holdings: Holdings, copies: Iterable[Copy]) -> list[str]:
    """What it landed is the base of every later run, so that is left out."""
    objects, found = holdings.objects - {repo.formats.oid_of("blob", b"")}, set()
    objects -= holdings.landed
    objects -= {repo.objects.commit(c).tree for c in holdings.landed if repo.objects.exists(c)}
    wanted = {oid.encode() for oid in objects}
    for head, journal, _ in copies:
        named = (oid for line in journal.lines() for oid in _QUOTED_OID.findall(line))
        if head.parent == run_id or not wanted.isdisjoint(named):
            found.add(head.id)
    for shard in known_shards(repo).values():
        for _, name, row in shard:
            if row.digest and (row.parent == run_id or objects & {*row.kept, *(row.change or ())}):
                found.add(name)
        for entry in repo.git.fields("ls-tree", "-rz", "--full-tree", shard.tip):
            if (words := entry.split())[2] in objects:
                found.add(words[3].split("/")[1])
    return sorted(found - {run_id})
