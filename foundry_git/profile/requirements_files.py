"""Following pip's requirements files to the files that they bring in."""

import posixpath
import re
from collections.abc import Callable, Iterable

_INCLUDE = re.compile(
    r"""^[ \t]*(?:-[rc][ \t]*|--(?:requirement|constraint)[ \t=]+)(?:"(.+?)"|'(.+?)'|(\S+))""",
    re.MULTILINE,
)


def with_included(names: Iterable[str], read: Callable[[str], str | None]) -> dict[str, str]:
    """Return the text of those files, and of all that they include with `-r` or `-c`, by path.

    `read` takes a path from the top of the project, and returns None if there is no such file.
    """
    found: dict[str, str | None] = {}
    waiting = list(names)
    while waiting:
        name = posixpath.normpath(waiting.pop())
        if name in found or name.split("/")[0] in ("", ".."):
            continue
        found[name] = text = read(name)
        for forms in _INCLUDE.findall(re.sub(r"\\\r?\n|\0", "", text or "")):
            waiting.append(posixpath.join(posixpath.dirname(name), "".join(forms)))
    return {name: text for name, text in found.items() if text is not None}
