"""The message and the authors of several commits that become one."""

import re
from collections.abc import Iterator, Sequence

from foundry_git.lineage.commits import (
    Original,
    Parts,
    Wording,
    split_trailers,
    with_co_authors,
)

_MARKERS = re.compile(r"(fixup|squash|amend)! \s*(?:(?:fixup|squash|amend)! \s*)*")
_REVERTS = re.compile(r"^This reverts commit ([0-9a-f]{7,})\b", re.MULTILINE)
# These two are from the Conventional Commits specification.
_TYPED_TITLE = re.compile(r"(?P<type>[A-Za-z]+)(?:\([^\n)]*\))?(?P<breaking>!)?: ")
_BREAKING_FOOTER = re.compile(r"^BREAKING[ -]CHANGE: ", re.MULTILINE)
_TYPE_WEIGHTS = {"feat": 3, "fix": 2, "perf": 1}


def squashed(commits: Sequence[Original]) -> Wording:
    """Word one commit for them all: by the first author, with the others as co-authors."""
    authors = [one.author for one in _without_reverted(commits)]
    wording = Wording(squashed_message(commits) or "(no message)", authors[0])
    return with_co_authors(wording, authors)


def squashed_message(commits: Sequence[Original], *, drop_markers: bool = False) -> str:
    """Join their messages, with every breaking change and then every trailer at the end.

    The message that matters most to a release tool goes first, since those read only the title.
    A `fixup!` or the like that names none of the commits stays as it is, unless `drop_markers`.
    """
    chains = _chains(_without_reverted(commits))
    parts = [_fold(chain, drop_marker=drop_markers) for chain in chains]
    trailers = dict.fromkeys(trailer for part in parts for trailer in part.trailers)
    texts, footers = [], []
    for text, _ in [max(parts, key=_weight), *parts] if parts else []:
        footer = _BREAKING_FOOTER.search(text, 1)
        texts.append(text[: footer.start()].rstrip() if footer else text)
        footers.append(text[footer.start() :] if footer else "")
    return "\n\n".join(filter(None, [*_without_repeats([*texts, *footers]), "\n".join(trailers)]))


def _without_reverted(commits: Sequence[Original]) -> Sequence[Original]:
    """Leave out each commit that a later one reverts, and that one, unless none would be left."""
    earlier, kept = list(commits), []
    while earlier:  # from the last, so that a revert which was itself reverted cancels nothing
        commit = earlier.pop()
        undone = [_reverted(commit, name, earlier) for name in _REVERTS.findall(commit.message)]
        if undone:
            earlier = [one for one in earlier if one not in undone]
        if not (undone and all(undone)):
            kept.append(commit)
    return kept[::-1] or commits


def _reverted(revert: Original, name: str, earlier: Sequence[Original]) -> Original | None:
    """Find the commit by its id, or else by its title, since a rebase changes ids."""
    title = revert.message.partition("\n")[0]

    def is_named(commit: Original) -> bool:
        subject = commit.message.partition("\n")[0]
        reapplied = subject.replace('Revert "', 'Reapply "', 1) if subject[:8] == 'Revert "' else ""
        return title in (f'Revert "{subject}"', f"revert: {subject}", reapplied)

    by_id = (one for one in earlier if one.oid.startswith(name))
    return next(by_id, None) or next(filter(is_named, reversed(earlier)), None)


def _fold(chain: Sequence[Original], *, drop_marker: bool) -> Parts:
    """Keep the text that `git rebase --autosquash` keeps, and the trailers of a `fixup!` too."""
    kept: list[Parts] = []
    has_squash = False
    for commit in chain:
        marker = _MARKERS.match(commit.message)
        if not marker or (commit is chain[0] and not drop_marker):
            kept.append(split_trailers(commit.message))
            continue
        body = _subject_and_body(commit.message)[1]
        has_squash = has_squash or marker[1] == "squash"
        if marker[1] == "amend" and body and not has_squash:  # after a `squash!`, it only adds
            kept = [split_trailers(body)]
            continue
        text, trailers = split_trailers(commit.message)
        kept.append(Parts("" if marker[1] == "fixup" else _subject_and_body(text)[1], trailers))
    text = "\n\n".join(part.text for part in kept if part.text)
    return Parts(text, [trailer for part in kept for trailer in part.trailers])


def _chains(commits: Sequence[Original]) -> list[list[Original]]:
    """List each commit that stays, followed by those that are folded into it, in Git's order."""
    subjects = [" ".join(_subject_and_body(one.message)[0].split("\n")) for one in commits]
    chains: list[list[int]] = []
    by_subject: dict[str, int] = {}
    last_for: dict[int, int] = {}  # the latest commit that names this one
    for number, subject in enumerate(subjects):
        target = None
        if marker := _MARKERS.match(subject):
            name = subject[marker.end() :]
            target = by_subject.get(name, _find_by_start(name, commits[:number], subjects))
        if target is None:
            by_subject.setdefault(subject, number)
            chains.append([number])
        else:
            chain = next(chain for chain in chains if target in chain)
            chain.insert(chain.index(last_for.get(target, target)) + 1, number)
            last_for[target] = number
    return [[commits[number] for number in chain] for chain in chains]


def _find_by_start(name: str, earlier: Sequence[Original], subjects: list[str]) -> int | None:
    """Find the first commit whose id starts with `name`, or else the first whose subject does."""
    if re.fullmatch(r"[0-9a-fA-F]{4,}", name):
        for number, commit in enumerate(earlier):
            if commit.oid.startswith(name.lower()):
                return number
    return next((n for n in range(len(earlier)) if subjects[n].startswith(name)), None)


def _subject_and_body(message: str) -> tuple[str, str]:
    subject, *body = re.split(r"\n\s*\n", message, maxsplit=1)
    return subject, "".join(body)


def _weight(part: Parts) -> tuple[bool, int]:
    """Rank a message by the release that it calls for: major, minor, patch or none."""
    if not (title := _TYPED_TITLE.match(part.text)):
        return False, 0 if part.text and not _MARKERS.match(part.text) else -1
    has_footer = any(map(_BREAKING_FOOTER.search, [part.text, *part.trailers]))
    return bool(title["breaking"]) or has_footer, _TYPE_WEIGHTS.get(title["type"].lower(), 0)


def _without_repeats(texts: Sequence[str]) -> Iterator[str]:
    """Leave out each text that has no paragraph of its own."""
    seen: set[str] = set()
    for text in texts:
        if not seen.issuperset(paragraphs := text.split("\n\n")):
            seen.update(paragraphs)
            yield text
