"""Templates for HTML, in which whatever a person or a step wrote stays text."""

from datetime import tzinfo
from importlib.resources import files

import jinja2

from foundry_git.base import limits
from foundry_git.base.ids import short
from foundry_git.base.text import count
from foundry_git.review import text
from foundry_git.review.timeline import tone_of

_MOST_ITEMS = 20  # of one warning
_MOST_OUTPUTS = 200


def environment(zone: tzinfo | None, *packages: str) -> jinja2.Environment:
    """Load the `templates` of this package and of `packages`. No zone means this machine's."""
    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name) for name in ("foundry_git.review", *packages)]
        ),
        autoescape=True,
        auto_reload=False,
        finalize=_safe,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(
        short=short,
        pieces=text.pieces,
        inline=text.inline,
        duration=text.duration,
        size=limits.size_text,
        clock=lambda time, pattern: time.astimezone(zone).strftime(pattern),
    )
    made.globals.update(count=count, tone_of=tone_of)
    made.globals.update(most_items=_MOST_ITEMS, most_outputs=_MOST_OUTPUTS)
    return made


def stylesheet(name: str) -> str:
    return (files("foundry_git.review") / "templates" / name).read_text(encoding="utf-8")


def _safe(value: object) -> object:
    """Spell out hidden characters. Every value passes through here, so no template can forget."""
    return text.visible(value) if type(value) is str else value
