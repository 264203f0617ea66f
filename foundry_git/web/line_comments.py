"""Comments on lines, written into the message that a work step is given."""

from typing import Annotated

import msgspec

from foundry_git.model.errors import Usage
from foundry_git.views.text import inline

_QUOTED_CHARS = 200


class Comment(msgspec.Struct, frozen=True):
    path: str
    line: Annotated[int, msgspec.Meta(ge=1)]
    code: str  # the line as it was shown
    text: str
    removed: bool = False  # `line` counts in the file as it was before the change
    outdated: bool = False  # the file has changed since the comment was written


def with_comments(message: str, comments_json: str) -> str:
    try:
        comments = msgspec.json.decode(comments_json or "[]", type=list[Comment])
    except msgspec.MsgspecError as cause:
        raise Usage(f"the comments cannot be read: {cause}", "load the page again") from None
    comments = sorted((c for c in comments if c.text.strip()), key=lambda c: (c.path, c.line))
    return "\n\n".join(filter(None, [message.strip(), *map(_written, comments)]))


def _written(comment: Comment) -> str:
    remarks = ["a removed line, numbered as before the change"] * comment.removed
    remarks += ["in an earlier version of the change"] * comment.outdated
    place = f"{inline(comment.path)}:{comment.line}" + f" ({'; '.join(remarks)})" * bool(remarks)
    return f"{place}\n> {inline(comment.code.strip(), _QUOTED_CHARS)}\n{comment.text.strip()}"
