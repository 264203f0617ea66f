"""`retries` and `backoff`, which test and effect steps share."""

from typing import Annotated

from msgspec import Meta

from foundry_git.model import key_checks
from foundry_git.model.config_place import Place
from foundry_git.model.keys import checked, key

MOST_RETRIES = 100
_LONGEST_BACKOFF_S = 3600.0

Retries = Annotated[int, Meta(ge=0, le=MOST_RETRIES)]
Backoff = Annotated[
    str, checked(key_checks.duration), key("The wait before a retry. It doubles.", '"5s"')
]


def check_backoff(backoff_s: float, retries: int, place: Place) -> None:
    if backoff_s and not retries:
        raise place.at("backoff").invalid("there are no retries", "add retries, or remove it")


def pause_before(retry: int, backoff_s: float) -> float:
    """The seconds to wait before that retry, counted from 1. The first try, 0, does not wait."""
    doublings = min(retry - 1, MOST_RETRIES)
    return min(backoff_s * 2.0**doublings, _LONGEST_BACKOFF_S) if retry else 0.0
