"""The Python controller: a program's own steps, made durable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from foundry_git.api import external
from foundry_git.api.opening import Opened
from foundry_git.api.values import Revision
from foundry_git.model import codec, rules
from foundry_git.model import events as ev
from foundry_git.model.errors import EffectInDoubt, FoundryError, Usage
from foundry_git.model.ids import Digest
from foundry_git.store import effects, publishing
from foundry_git.store.session import Session


@dataclass(frozen=True)
class Done:
    """The effect has happened, with this result."""

    result: Any = None


@dataclass(frozen=True)
class NotDone:
    """The effect has not happened."""


class Controller:
    """Writes to one run under its lease. `Store.control` makes one.

    On a run that has ended, it holds no lease and only replays what was recorded.
    """

    def __init__(self, opened: Opened, session: Session | None) -> None:
        self._opened, self._session = opened, session
        self._runs, self._run_id = opened.runs, opened.state.head.id

    def effect(
        self,
        key: str,
        function: Callable[[], Any],
        *,
        request: Any = None,
        probe: Callable[[], Done | NotDone | None] | None = None,
        idempotent: bool = False,
    ) -> Any:
        """Reserve `key`, call `function`, and record its JSON result; on replay, return that."""
        if done := self._begin(key, request, probe, idempotent):
            return done.result
        session = self._writer()
        try:
            result = _text(key, function())
        except BaseException as error:
            with suppress(FoundryError):  # only its type: the message may hold a secret
                session.append(ev.EffectExited(key, f"it raised {type(error).__name__}"))
            raise
        effects.complete(session, effects.completion(key, result, by="controller"))
        session.confirm_urgent()
        return _value(result)

    def reserve(self, key: str, *, request: Any = None) -> Done | None:
        """None means: act now, then call `complete`. `Done` holds an earlier result."""
        return self._begin(key, request, None, False)

    def complete(self, key: str, result: Any = None) -> None:
        effects.check_key(key)
        text = _text(key, result)
        if self._session is None and text == self._recorded(key, None):
            return
        effects.complete(self._writer(), effects.completion(key, text, by="controller"))
        self._writer().confirm_urgent()

    def record(self, type: str, data: Any = None) -> None:
        """Add an event of your own. Its type starts with "x."."""
        fact = external.custom_event(type, data)
        if self._session or external.fingerprint(fact) not in self._recorded_events:
            self._writer().append(fact)

    def publish(self, name: str, path: Path | str, *, expected: str | None) -> Revision:
        """Publish a file as the revision of artifact `name` that follows `expected`."""
        runs, state, remote = self._opened
        return external.publish(runs, state, remote, self._session, name, Path(path), expected)

    def update_ref(self, ref: str, new: str, *, expected: str | None) -> None:
        """Move `ref` to `new` only if it is at `expected`; None means it must not exist."""
        repo = self._runs.repo
        target = external.object_id(repo, new, must_exist=True)
        old = None if expected is None else external.object_id(repo, expected, must_exist=False)
        if self._recorded(*publishing.ref_update_key(ref, old, target)) is None:
            publishing.update_ref(self._writer(), ref, expected=old, new=target)

    def finish(self, *, failed: bool = False) -> None:
        """End the run. From here on, this controller only replays."""
        external.finish(self._runs, self._run_id, self._session, failed=failed)
        self._session = None

    def _begin(
        self,
        key: str,
        request: Any,
        probe: Callable[[], Done | NotDone | None] | None,
        idempotent: bool,
    ) -> Done | None:
        effects.check_key(key)
        digest = external.request_digest(request)
        result = None if self._session else self._recorded(key, digest)
        if result is None:
            asked = (lambda: _finding(key, probe())) if probe else None
            result = effects.begin(self._writer(), key, digest, probe=asked, idempotent=idempotent)
        return None if result is None else Done(_value(result))

    def _recorded(self, key: str, request: Digest | None) -> str | None:
        return effects.recorded(self._runs.ledger, self._run_id, key, request)

    @cached_property
    def _recorded_events(self) -> set[Digest]:
        return external.recorded_events(self._runs, self._run_id)

    def _writer(self) -> Session:
        if self._session is None:
            raise rules.ended(self._runs.ledger.head(self._run_id))
        return self._session


@contextmanager
def control(
    opened: Opened, *, takeover: bool, ttl_s: float | None, batch: bool
) -> Iterator[Controller]:
    runs, state, remote = opened
    external.check_external(state)
    if state.head.outcome:
        opened.settle()
        yield Controller(opened, None)
        return
    session = Session.acquire(runs, state, remote, takeover=takeover, ttl_s=ttl_s, batching=batch)
    with session:
        try:
            session.confirm_urgent()
            yield Controller(opened, session)
        except BaseException as error:
            stop = ev.RunStopped("interrupted")
            if isinstance(error, EffectInDoubt):
                stop = ev.RunStopped("blocked", ev.Problem(error.code, error.message, error.hint))
            with suppress(FoundryError, OSError):
                session.release(stop)
            raise


def _text(key: str, result: Any) -> str:
    return codec.encode_user_json(result, f"the result of {key!r}").decode()


def _value(text: str) -> Any:
    """A result as the caller gets it. One that a person gave to `resolve` need not be JSON."""
    try:
        return msgspec.json.decode(text) if text else None
    except (msgspec.DecodeError, RecursionError):
        return text


def _finding(key: str, answer: object) -> effects.Found | bool | None:
    if isinstance(answer, Done):
        return effects.Found(_text(key, answer.result))
    if answer is None or isinstance(answer, NotDone):
        return None if answer is None else False
    raise Usage(
        f"the probe of {key!r} returned a {type(answer).__name__}",
        "return Done(result), NotDone(), or None if it cannot tell",
    )
