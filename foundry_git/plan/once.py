"""A key of `once` is a run with one effect. Its id follows from the key, so every clone agrees."""

import re
import unicodedata

from foundry_git.base import limits
from foundry_git.base.errors import Usage
from foundry_git.base.ids import digest_of
from foundry_git.base.text import typed_text
from foundry_git.plan.plan import Plan

#: The run's one effect, and what it has for a plan. Its story is the key.
EFFECT = "once"
PLAN = {"foundry": "once"}


def is_once(plan: Plan) -> bool:
    return plan.custom == PLAN and not plan.steps


def clean_key(key: object) -> str:
    """Return the key in one spelling, whichever system it was typed or saved on."""
    if not isinstance(key, str):
        raise Usage(f"the key is a {type(key).__name__}, not text", "pass a str")
    if not key.strip():
        raise Usage("the key is empty", "if it comes from a variable, see that that is set")
    return unicodedata.normalize("NFC", typed_text(key, "the key", limits.MESSAGE_BYTES))


def run_id_of(key: str) -> str:
    """Return the id of the key's run. If this ever changed, old keys would be done again."""
    words = "-".join(re.findall("[A-Za-z0-9]+", key)).lower()[:32].rstrip("-")
    digits = digest_of(key.encode()).removeprefix("blake3:")[:16]
    return "-".join(filter(None, ("once", words, digits)))
