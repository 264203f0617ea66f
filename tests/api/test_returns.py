import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pytest

from foundry_git import Done
from tests.store.support import RUN, refused


@dataclass(frozen=True)
class Receipt:
    cents: Decimal
    at: datetime
    tags: frozenset[str] = frozenset()


@dataclass
class Tree:
    children: "list[Tree]"


class Plain:
    pass


@dataclass
class HoldsPlain:
    inner: list[Plain]


@dataclass
class Dangling:
    inner: "Missing"  # noqa: F821


RECEIPT = Receipt(Decimal("1.10"), datetime(2030, 1, 2, tzinfo=UTC), frozenset("ab"))


def never():
    raise AssertionError("it was called")


@pytest.mark.parametrize(
    ("returns", "given", "typed"),
    [
        (Receipt, RECEIPT, RECEIPT),
        (Receipt, {"cents": "1.10", "at": "2030-01-02T00:00:00Z", "tags": ["a", "b"]}, RECEIPT),
        (dict[int, tuple[bytes, Receipt]], {1: (b"\0", RECEIPT)}, {1: (b"\0", RECEIPT)}),
        (Receipt | None, None, None),
        (Any, (1,), [1]),
        (Tree, Tree([Tree([])]), Tree([Tree([])])),
    ],
)
def test_a_result_is_typed_alike_on_the_first_call_and_on_replay(store, returns, given, typed):
    with store.control(RUN) as controller:
        assert controller.effect("k", lambda: given, returns=returns) == typed
        assert (
            controller.effect("found", never, probe=lambda: Done(given), returns=returns) == typed
        )
        assert asyncio.run(controller.effect_async("a", lambda: given, returns=returns)) == typed
        controller.finish()
    with store.control(RUN) as controller:
        for key in ("k", "found", "a"):
            assert controller.effect(key, never, returns=returns) == typed


def test_an_unusable_type_is_refused_before_the_work(store):
    unusable = (Plain, HoldsPlain, Dangling, Receipt | dict, "Receipt", RECEIPT, [int])
    with store.control(RUN) as controller:
        for returns in (*unusable, dict[tuple[int, int], int], dict[Receipt, int]):
            with refused("USAGE", "nothing was reserved"):
                controller.effect("k", never, returns=returns)
        controller.finish()


def test_a_result_of_another_type_is_recorded_and_not_made_again(store):
    with store.control(RUN) as controller:
        for function in (lambda: {"cents": "5"}, never):
            with refused("USAGE", "is done, but .* `at`"):
                controller.effect("k", function, returns=Receipt)
        assert controller.effect("k", never) == {"cents": "5"}
        with refused("USAGE", "cannot be stored"):
            controller.effect("plain", Plain, returns=Receipt)
    assert store.get_run(RUN).in_doubt == ("plain",)
