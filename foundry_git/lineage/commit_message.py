"""Commit messages: reading them, and giving them a short title, trailers and co-authors."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from foundry_git.base.errors import LimitExceeded
from foundry_git.base.ids import Oid
from foundry_git.base.text import title_of
from foundry_git.git.command import Git

#: With none of the user's settings, which could rename trailers or take "#12" for a comment.
_PARSER = Git(
    Path("/"),
    ("-c", "core.commentChar=\x01"),
    {
        "GIT_DIR": os.devnull,
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CONFIG_COUNT": "0",
        "GIT_CONFIG_PARAMETERS": "",
    },
)
#: Git takes these for trailers too: an address, and the title of a commit that was squashed in.
_NO_TRAILER = re.compile(r"\w+://|(build|chore|ci|docs|feat|fix|perf|refactor|revert|style|test): ")
_MOST_COMMITS = 10_000


class Wording(NamedTuple):
    """All of a commit but its tree, its parent and its committer."""

    message: str
    author: str | None = None  # with a time; None for the user, now


class Original(NamedTuple):
    """One of the commits that a change was made in."""

    oid: Oid
    author: str  # with a time
    message: str


class Parts(NamedTuple):
    text: str
    trailers: list[str]  # as they were written, each with the lines that continue it


def with_short_title(text: str) -> str:
    """Put a short title above `text`, unless its first line will do for one."""
    title, (first, _, rest) = title_of(text), text.partition("\n")
    body = rest.strip("\n") if " ".join(first.lstrip("# ").split()) == title else text
    return f"{title}\n\n{body}".strip()


def split_trailers(message: str) -> Parts:
    """Take the trailers off a message. Other lines of their paragraph stay with the text."""
    lines = message.strip().split("\n")
    start = max((number for number, line in enumerate(lines) if not line.strip()), default=0)
    keys = set()
    if start and any(":" in line for line in lines[start:]):
        # Git only reads here. If it wrote the message, it would respell the user's own lines.
        data = f"{message.strip()}\n".encode(errors="replace")
        parsed = _PARSER.text("interpret-trailers", "--parse", "--no-divider", stdin=data)
        keys = {line.partition(":")[0] for line in parsed.split("\n") if line}
    text, trailers = lines[:start], list[list[str]]()
    is_trailer = False
    for line in lines[start:]:
        if is_trailer and line[0].isspace():
            trailers[-1].append(line)
            continue
        key, colon, _ = line.partition(":")
        is_trailer = bool(colon) and key.rstrip() in keys and not _NO_TRAILER.match(line)
        if is_trailer:
            trailers.append([line])
        else:
            text.append(line)
    return Parts("\n".join(text).rstrip(), ["\n".join(one) for one in trailers])


def with_trailers(message: str, trailers: Iterable[str]) -> str:
    """Add those that it lacks, in its own block of trailers if it ends in one."""
    message, wanted = message.strip(), dict.fromkeys(trailers)
    present = set(split_trailers(message).trailers if wanted else ())
    if not (new := [one for one in wanted if one not in present]):
        return message
    return message + ("\n" if present else "\n\n") + "\n".join(new)


def with_co_authors(wording: Wording, authors: Iterable[str]) -> Wording:
    others = (
        person(author) for author in authors if person(author) != person(wording.author or author)
    )
    return wording._replace(
        message=with_trailers(wording.message, (f"Co-authored-by: {who}" for who in others))
    )


def person(stamp: str) -> str:
    """Return the name and address, without the time."""
    return stamp.rpartition(">")[0] + ">"


def commits_in(git: Git, old: Oid, new: str) -> list[Original]:
    """List what `new` has and `old` lacks, oldest first.

    Merges are listed only if there is nothing else.
    """
    flags = ("--reverse", "--topo-order", "--no-commit-header", "--encoding=UTF-8", "--date=raw")
    for merges in ("--no-merges", "--merges"):
        query = (
            merges,
            f"--max-count={_MOST_COMMITS + 1}",
            "--format=%H%x00%an <%ae> %ad%x00%B%x00",
            new,
            f"^{old}",
            "--",
        )
        fields = git.output("rev-list", *flags, *query).decode(errors="replace").split("\0")
        rows = zip(fields[::3], fields[1::3], fields[2::3], strict=False)
        if found := [Original(Oid(oid.strip()), by, text.strip()) for oid, by, text in rows]:
            break
    if len(found) > _MOST_COMMITS:
        raise LimitExceeded(
            f"the change has more than {_MOST_COMMITS:,} commits",
            "squash them, or check which branch it is for",
        )
    return found
