"""One call of an effect from Python: its arguments, its probe's answer, and its result's type."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from inspect import CORO_CREATED, getcoroutinestate, isawaitable, iscoroutine, iscoroutinefunction
from typing import Any, Self

import msgspec

from foundry_git.base import codec
from foundry_git.base.errors import FoundryError, Hint, Usage
from foundry_git.base.files import call_callers
from foundry_git.plan.plan import EFFECT
from foundry_git.programs import plumbing
from foundry_git.programs.once import OnceWork
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.events import EffectCompleted, EffectExited
from foundry_git.store.state import resolve_command

UNSTORABLE = "its result could not be stored"
_TYPE_HINT = "name a dataclass, or another type that msgspec reads from JSON"
_ASYNC_HINT = "give an async function to effect_async, or wrap it in lambda: asyncio.run(...)"


@dataclass(frozen=True)
class Done:
    """The effect has happened, with this result."""

    result: Any = None


@dataclass(frozen=True)
class NotDone:
    """The effect has not happened."""


#: A probe's answer. None: it cannot tell.
Answer = Done | NotDone | None


class EffectCall:
    """One call of an effect. It checks the arguments before anything is reserved.

    A mistake that was found after the reservation would leave the effect in doubt.
    """

    function: Callable[[], object]
    probe: Callable[[], object] | None
    idempotent: bool

    def __init__(self, key: str, request: Any = None, returns: Any = None) -> None:
        self.key, self.request = key, plumbing.request_digest(request)
        try:
            self._decoder = None if returns is None else _decoder_for(returns)
        except (TypeError, ValueError, NameError) as cause:
            message = f"returns={returns!r:.200} cannot be used: {cause}; nothing was reserved"
            raise Usage(message, _TYPE_HINT) from None

    def of(self, function: Any, probe: Any, *, idempotent: bool, may_be_async: bool) -> Self:
        """Give it the functions to call."""
        self._check("function", function, may_be_async)
        if probe is not None:
            self._check("probe", probe, may_be_async)
        self.function, self.probe, self.idempotent = function, probe, idempotent
        return self

    def _check(self, what: str, function: object, may_be_async: bool) -> None:
        if not callable(function):
            if iscoroutine(function):
                function.close()  # or Python warns that it was never awaited
            raise Usage(
                f"the {what} of {self.key!r} is not a function; nothing was reserved",
                "pass the function, not its result: partial(f, x), not f(x)",
            )
        if not may_be_async and iscoroutinefunction(function):
            raise Usage(f"the {what} of {self.key!r} is async; nothing was reserved", _ASYNC_HINT)

    def act(self, session: Session, key: str) -> EffectCompleted:
        """Call the function that is reserved under `key`. If it gives no result, record that."""
        returned = False
        try:
            value = call_callers(self.function)
            returned = True
            return self.result(session, key, value)
        except BaseException as error:
            with suppress(FoundryError, OSError):
                session.append(EffectExited(key, UNSTORABLE if returned else raised(error)))
            raise

    def ask(self) -> effects.Found | bool | None:
        assert self.probe is not None
        return self.finding(call_callers(self.probe))

    def finding(self, answer: object) -> effects.Found | bool | None:
        if isinstance(answer, Done):
            return effects.Found(self.text(answer.result))
        if answer is None or isinstance(answer, NotDone):
            return None if answer is None else False
        raise Usage(
            f"the probe of {self.key!r} returned a {type(answer).__name__}",
            "return Done(result), NotDone(), or None if it cannot tell",
        )

    def result(self, session: Session, key: str, value: object) -> EffectCompleted:
        """Return the event that records `value`. An error says how to settle the effect."""
        try:
            return effects.completion(key, self.text(value), by="controller")
        except FoundryError as error:
            resolve = resolve_command(session.head, key)
            if iscoroutine(value) and getcoroutinestate(value) == CORO_CREATED:
                value.close()  # or Python warns that it was never awaited
                hint = Hint("that coroutine never began; to free the effect", f"{resolve} --retry")
            else:
                hint = Hint("to record it", f"{resolve} --done --result-file FILE")
            message = f"{error.message}\nthe function was called, so the effect is in doubt"
            raise type(error)(message, *error.hints, hint) from None

    def text(self, value: object) -> str:
        """Return the result as it is stored. One of the wrong type is too: the work is done."""
        if value is None:
            return "null"
        what = f"the result of {self.key!r}"
        if isawaitable(value):
            raise Usage(f"{what} has to be awaited, and is not JSON", _ASYNC_HINT)
        if self._decoder:
            try:
                value = msgspec.to_builtins(value, str_keys=True, order="deterministic")
            except (TypeError, ValueError, RecursionError) as cause:
                raise Usage(f"{what} cannot be stored as JSON: {cause}", _TYPE_HINT) from None
        return codec.encode_user_json(value, what).decode()

    def value(self, text: str) -> Any:
        """Return a stored result as the caller gets it. One given to `resolve` may not be JSON."""
        try:
            plain = msgspec.json.decode(text) if text else None
        except (msgspec.DecodeError, RecursionError):
            plain = text
        if self._decoder is None:
            return plain
        try:
            return self._decoder.decode(msgspec.json.encode(plain))
        except msgspec.ValidationError as cause:
            raise Usage(
                f"{self.key!r} is done, but its recorded result does not fit returns=: {cause}",
                "name a type that fits it, such as one with defaults or with | None; "
                "without returns= it comes back as plain JSON",
            ) from None


class Function(OnceWork):
    """A Python function, as what `Store.once` does."""

    noun = "function"
    spelling = {  # noqa: RUF012
        "remote": 'remote="{}"',
        "local": "local=True",
        "wait": "wait_s=600",
        "request": "request",
    }

    def __init__(
        self,
        call: EffectCall,
        function: Callable[[], object],
        probe: Callable[[], Answer] | None,
        *,
        idempotent: bool,
    ) -> None:
        self._call = call.of(function, probe, idempotent=idempotent, may_be_async=False)
        self.request, self.has_probe, self.idempotent = call.request, probe is not None, idempotent

    def probe(self, session: Session) -> effects.Found | bool | None:
        return self._call.ask()

    def act(self, session: Session) -> EffectCompleted:
        return self._call.act(session, EFFECT)


def raised(error: BaseException) -> str:
    """Describe the error by its type alone, since its message may hold a secret."""
    return f"it raised {type(error).__name__}"


@lru_cache(256)
def _decoder_for(returns: Any) -> "msgspec.json.Decoder[Any]":
    """Return a decoder, or raise for a type that msgspec would refuse only once it had a result."""
    from msgspec import inspect as mi

    containers = (mi.CollectionType, mi.TupleType, mi.DictType)
    whole = mi.type_info(returns)
    todo: list[object] = [whole]
    seen: set[int] = set()  # a type may hold itself
    while todo:
        part = todo.pop()
        if isinstance(part, mi.CustomType) and part.cls is not object:
            raise TypeError(f"JSON cannot express a {part.cls!r:.100}")
        if isinstance(part, mi.DictType) and (
            isinstance(part.key_type, containers) or hasattr(part.key_type, "fields")
        ):
            raise TypeError("JSON has no keys that hold several values")
        if isinstance(part, tuple):
            todo += part
        elif isinstance(part, mi.Field):
            todo.append(part.type)
        elif isinstance(part, mi.Type) and id(part) not in seen:
            seen.add(id(part))
            todo += msgspec.structs.astuple(part)
    return msgspec.json.Decoder(returns)
