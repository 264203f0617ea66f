"""The Python controller: a program's own steps, made durable."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from foundry_git.api.effect_call import Answer, Done, EffectCall
from foundry_git.base.errors import FoundryError
from foundry_git.base.files import disk_errors
from foundry_git.base.ids import Digest
from foundry_git.base.locks import Turns
from foundry_git.programs import plumbing
from foundry_git.programs.plumbing import move_ref, ref_update_key
from foundry_git.review.values import Revision
from foundry_git.sharing.open_run import Opened
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.events import completion_conflict
from foundry_git.store.state import ended

if TYPE_CHECKING:  # asyncio is slow to import
    from foundry_git.api.async_effects import AsyncEffects


T = TypeVar("T")


class _Options(TypedDict, total=False):
    request: Any
    idempotent: bool


class EffectOptions(_Options, total=False):
    """The keywords that the overloads of `effect` have in common."""

    probe: Callable[[], Answer] | None


class _AsyncEffectOptions(_Options, total=False):
    probe: Callable[[], Awaitable[Answer] | Answer] | None


class Controller:
    """Writes to one run under its lease. `Store.control` makes one.

    On a run that has ended, it holds no lease and only replays what was recorded.
    """

    def __init__(self, opened: Opened, session: Session | None) -> None:
        self._opened, self._held = opened, session
        self._runs, self._run_id = opened.runs, opened.state.head.id
        self._turns = Turns()
        self._async: AsyncEffects | None = None

    @property
    def _session(self) -> Session | None:
        """The lease, which only the process that took it may use. None once the run has ended."""
        if self._held:
            self._held.check_process()
        return self._held

    @overload
    def effect(
        self,
        key: str,
        function: Callable[[], object],
        *,
        returns: type[T],
        **options: Unpack[EffectOptions],
    ) -> T: ...

    @overload
    def effect(
        self,
        key: str,
        function: Callable[[], object],
        *,
        returns: Any = None,
        **options: Unpack[EffectOptions],
    ) -> Any: ...

    def effect(
        self,
        key: str,
        function: Callable[[], object],
        *,
        request: Any = None,
        probe: Callable[[], Answer] | None = None,
        idempotent: bool = False,
        returns: Any = None,
    ) -> Any:
        """Reserve `key`, call `function`, and record its JSON result; on replay, return that.

        With `returns`, the result is of that type, on the first call and on replay alike.
        """
        effects.check_key(key)
        call = EffectCall(key, request, returns)
        call.of(function, probe, idempotent=idempotent, may_be_async=False)
        with self._turn(key), disk_errors():
            if (session := self._held) is None:
                return call.value(self._replay(call))
            with session.acting():
                ask = None if probe is None else call.ask
                result = effects.begin(session, key, call.request, probe=ask, idempotent=idempotent)
                if result is None:
                    done = call.act(session, key)
                    effects.complete(session, done)
                    session.push_if_urgent()
                    result = done.result
        return call.value(result)

    @overload
    async def effect_async(
        self,
        key: str,
        function: Callable[[], object],
        *,
        returns: type[T],
        **options: Unpack[_AsyncEffectOptions],
    ) -> T: ...

    @overload
    async def effect_async(
        self,
        key: str,
        function: Callable[[], object],
        *,
        returns: Any = None,
        **options: Unpack[_AsyncEffectOptions],
    ) -> Any: ...

    async def effect_async(
        self,
        key: str,
        function: Callable[[], object],
        *,
        request: Any = None,
        probe: Callable[[], Awaitable[Answer] | Answer] | None = None,
        idempotent: bool = False,
        returns: Any = None,
    ) -> Any:
        """Do as `effect`, for many at once. A function that is not `async` runs in a thread."""
        effects.check_key(key)
        call = EffectCall(key, request, returns)
        call.of(function, probe, idempotent=idempotent, may_be_async=True)
        tasks = self._async_effects()
        if self._session:
            return call.value(await tasks.run(call))
        return call.value(await tasks.read(partial(self._replay, call)))

    @disk_errors()
    def reserve(self, key: str, *, request: Any = None) -> Done | None:
        """Reserve `key` and return None: act now, then `complete`. If done, return `Done`."""
        effects.check_key(key)
        call, session = EffectCall(key, request), self._session
        result = effects.begin(session, key, call.request) if session else self._replay(call)
        return None if result is None else Done(call.value(result))

    @disk_errors()
    def complete(self, key: str, result: Any = None) -> None:
        """Record a reserved effect's JSON result. Repeating it with that result does nothing."""
        effects.check_key(key)
        text = EffectCall(key).text(result)
        if self._session is None and (known := self._runs.ledger.completion(self._run_id, key)):
            if text == self._recorded(key, None):
                return
            raise completion_conflict(self._opened.state, key, known)
        effects.complete(self._writer(), effects.completion(key, text, by="controller"))
        self._writer().push_if_urgent()

    @disk_errors()
    def record(self, type: str, data: Any = None) -> None:
        """Add an event of your own. Its type starts with "x."."""
        fact = plumbing.custom_event(type, data)
        if self._session or plumbing.fingerprint(fact) not in self._recorded_events:
            session = self._writer()
            session.append(fact)
            if session.batching:
                session.flush_and_push()

    @disk_errors()
    def publish(self, name: str, path: Path | str, *, expected: str | None) -> Revision:
        """Publish a file as the revision of artifact `name` that follows `expected`."""
        with self._turn(f"artifact {name}"):
            return plumbing.publish(self._opened, self._session, name, Path(path), expected)

    @disk_errors()
    def update_ref(self, ref: str, new: str, *, expected: str | None) -> None:
        """Move `ref` to `new` only if it is at `expected`; None means it must not exist."""
        old, target = plumbing.ref_move(self._runs.repo, expected, new)
        key, request = ref_update_key(ref, old, target)
        with self._turn(key):
            if self._recorded(key, request) is None:
                move_ref(self._writer(), ref, expected=old, new=target)

    @disk_errors()
    def finish(self, *, failed: bool = False) -> None:
        """End the run. From here on, this controller only replays."""
        plumbing.finish(self._runs, self._run_id, self._session, failed=failed)
        self._held = None

    def _turn(self, key: str) -> AbstractContextManager[object]:
        if self._held:  # first: in a forked process, a thread that is gone may hold the turn
            self._held.check_process()
        return self._turns.take(key)

    def _replay(self, call: EffectCall) -> str:
        """Return the effect's recorded result, on a run that has ended."""
        if (result := self._recorded(call.key, call.request)) is None:
            raise self._ended()
        return result

    def _async_effects(self) -> "AsyncEffects":
        from foundry_git.api.async_effects import AsyncEffects

        tasks = self._async
        if tasks is None or not tasks.is_of_this_loop():
            tasks = self._async = AsyncEffects(self._held, self._turns)
        return tasks

    def _recorded(self, key: str, request: Digest | None) -> str | None:
        return effects.recorded(self._runs.ledger, self._run_id, key, request)

    @cached_property
    def _recorded_events(self) -> dict[Digest, int]:
        return plumbing.recorded_events(self._runs, self._run_id)

    def _writer(self) -> Session:
        if self._session is None:
            raise self._ended()
        return self._session

    def _ended(self) -> FoundryError:
        return ended(self._runs.ledger.head(self._run_id))


class Control:
    """What `Store.control` returns. It gives a `Controller` to `with` or to `async with`."""

    def __init__(
        self, open_run: Callable[[], Opened], *, takeover: bool, ttl_s: float | None, batch: bool
    ) -> None:
        self._open_run, self._takeover, self._ttl_s, self._batch = open_run, takeover, ttl_s, batch
        # Opening may fetch, so under an event loop it waits for the block.
        self._opened = None if _is_in_event_loop() else open_run()

    @disk_errors()
    def __enter__(self) -> Controller:
        opened, self._opened = self._opened or self._open_run(), None
        plumbing.check_external(opened.state)
        self._session = session = self._take_lease(opened)
        if session:
            with plumbing.stopping_on_error(session):
                session.push_if_urgent()
        self._controller = Controller(opened, session)
        return self._controller

    def _take_lease(self, opened: Opened) -> Session | None:
        """Take the lease. Return None if the run has ended, perhaps while we were taking it."""
        if opened.state.head.outcome:
            opened.flush()
            return None
        session = Session(*opened)
        session.acquire(takeover=self._takeover, ttl_s=self._ttl_s, batching=self._batch)
        if not session.head.outcome:
            return session
        with session:
            return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._session and error is not None:
            plumbing.stop_for(self._session, error)
        elif self._session:
            with disk_errors(), self._session:
                self._session.release()

    async def __aenter__(self) -> Controller:
        from foundry_git.api.async_effects import DeferredCancel

        with DeferredCancel() as deferred:
            controller = await deferred.in_own_thread(self.__enter__)
            if cancel := deferred.cancel:
                await deferred.in_own_thread(partial(self.__exit__, type(cancel), cancel, None))
        return controller

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        from foundry_git.api.async_effects import DeferredCancel

        with DeferredCancel() as deferred:
            await self._controller._async_effects().close(deferred, error)
            error = error or deferred.cancel
            await deferred.in_own_thread(partial(self.__exit__, kind, error, trace))


def _is_in_event_loop() -> bool:
    if "asyncio" not in sys.modules:
        return False
    try:
        sys.modules["asyncio"].get_running_loop()
    except RuntimeError:
        return False
    return True
