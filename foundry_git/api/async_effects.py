"""Effects under asyncio. One thread does the store's work for all tasks, a batch at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from foundry_git.api.effect_call import UNSTORABLE, EffectCall, raised
from foundry_git.base import limits
from foundry_git.base.errors import EffectCompletionConflict, Fenced, FoundryError
from foundry_git.base.files import disk_error
from foundry_git.base.locks import Turns
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.events import (
    EffectAbandoned,
    EffectExited,
    EffectReserved,
    EffectRetried,
    Fact,
)
from foundry_git.store.writer import Write

T = TypeVar("T")

#: The others wait. The rest of the limit is left for nested effects, and for those in doubt.
MOST_AT_ONCE = limits.OPEN_EFFECTS // 2
_TURN_POLL_S = 0.01
_STARTING = (EffectReserved, EffectRetried)

#: The effects whose functions the current task is inside.
_enclosing: ContextVar[tuple[tuple["AsyncEffects", str], ...]] = ContextVar("effects", default=())


class DeferredCancel:
    """Holds back a task's cancellation until the `with` block ends.

    A thread cannot be stopped, so the task must wait for it and record what it did.
    """

    def __init__(self) -> None:
        self.cancel: asyncio.CancelledError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.check()

    def check(self) -> None:
        if self.cancel:
            raise self.cancel

    async def wait(self, future: "asyncio.Future[T]") -> T:
        while not future.done():
            try:
                await asyncio.wait([future])  # which, unlike `await future`, never cancels it
            except asyncio.CancelledError as cancel:
                self.cancel = cancel
        return future.result()

    async def in_own_thread(self, function: Callable[[], T]) -> T:
        """Call it in a new thread, since the caller's work may fill all of the loop's own."""
        thread = ThreadPoolExecutor(1)
        try:
            return await self.wait(asyncio.get_running_loop().run_in_executor(thread, function))
        finally:
            thread.shutdown(wait=False)

    async def call(self, function: Callable[[], object]) -> object:
        """Return the result of the caller's function. Only an awaitable can be cancelled."""
        if iscoroutinefunction(function):
            return await function()
        in_thread = partial(copy_context().run, _stopping_safely, function)
        value = await self.wait(asyncio.get_running_loop().run_in_executor(None, in_thread))
        if not isawaitable(value):
            return value
        if self.cancel:
            asyncio.ensure_future(value).cancel()
            raise self.cancel
        return await value


_Job = Write | Callable[[], object]


class AsyncEffects:
    """Runs the effects of one controller on one event loop."""

    def __init__(self, session: Session | None, turns: Turns) -> None:
        self._session = session
        self._loop, self._thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        self._jobs: dict[asyncio.Future[Any], _Job] = {}
        self._is_busy = self._is_closed = False
        self._thread_turns = turns
        self._task_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._room = asyncio.Semaphore(MOST_AT_ONCE)
        #: For each effect that is under way: a future that ends with it, and its task.
        self._under_way: dict[asyncio.Future[None], asyncio.Task[Any] | None] = {}

    def is_of_this_loop(self) -> bool:
        return self._loop is asyncio.get_running_loop()

    async def read(self, function: Callable[[], T]) -> T:
        with DeferredCancel() as deferred:
            result: T = await deferred.wait(self._submit(function))
            return result

    async def run(self, call: EffectCall) -> str:
        """Return the effect's result, once that is on the disk and on the deciding remote."""
        session, probe = self._session, call.probe
        assert session is not None
        async with self._turn(call.key):
            with session.acting(), DeferredCancel() as deferred:
                start = effects.Start(
                    session,
                    call.key,
                    call.request,
                    has_probe=probe is not None,
                    idempotent=call.idempotent,
                )
                result: str | None = await deferred.wait(self._submit(start.look_up))
                if result is not None:
                    return result
                deferred.check()
                finding = call.finding(await deferred.call(probe)) if probe else None
                deferred.check()
                write = start.events_for(finding)
                try:
                    await deferred.wait(self._submit(write))
                    result = start.outcome(write)
                except EffectCompletionConflict:  # `outcome` then reads the ledger
                    result = await self.read(partial(start.outcome, write))
                if result is not None:
                    return result
                return await self._act(session, call, write.facts[-1], deferred)

    async def close(self, deferred: DeferredCancel, error: BaseException | None) -> None:
        """Start no more, and let those under way be recorded. A cancellation reaches them too."""
        self._is_closed = True
        is_stopping = error is not None and not isinstance(error, Exception)
        while self._under_way:
            if is_stopping:
                for task in set(self._under_way.values()):
                    if task and not task.cancelling():
                        task.cancel()
            try:
                await asyncio.wait(list(self._under_way))
            except asyncio.CancelledError as cancel:
                deferred.cancel, is_stopping = cancel, True

    async def _act(
        self, session: Session, call: EffectCall, start: Fact, deferred: DeferredCancel
    ) -> str:
        async def record_end(fact: Fact) -> None:
            with suppress(FoundryError):  # a second failure must not hide the first
                await deferred.wait(self._submit(Write([fact])))

        key = call.key
        if deferred.cancel and isinstance(start, EffectReserved):
            await record_end(EffectAbandoned(key, "it was cancelled before it began", "controller"))
            raise deferred.cancel
        try:
            deferred.check()
            value = await deferred.call(call.function)
        except GeneratorExit:  # the loop has gone, so nothing can be awaited
            raise
        except BaseException as error:
            is_cancel = isinstance(error, asyncio.CancelledError)
            await record_end(EffectExited(key, "it was cancelled" if is_cancel else raised(error)))
            raise
        try:
            done = call.result(session, key, value)
        except FoundryError:
            await record_end(EffectExited(key, UNSTORABLE))
            raise
        await deferred.wait(self._submit(Write([done])))
        return done.result

    @asynccontextmanager
    async def _turn(self, key: str) -> AsyncIterator[None]:
        """Let one task or thread at a time have a key, so that none acts on a stale probe."""
        enclosing = _enclosing.get()
        # An effect inside another must not wait for what the outer one holds.
        is_nested = any(owner is self for owner, _ in enclosing)
        turn = self._task_turns.setdefault(key, asyncio.Lock())
        async with (
            nullcontext() if (self, key) in enclosing else turn,
            nullcontext() if is_nested else self._room,
        ):
            thread_turn = self._thread_turns.take(key)
            while not thread_turn.acquire(blocking=False):
                await asyncio.sleep(_TURN_POLL_S)
            over = self._loop.create_future()
            self._under_way[over] = asyncio.current_task()
            _enclosing.set((*enclosing, (self, key)))
            try:
                if self._is_closed and not (is_nested and len(self._under_way) > 1):
                    raise Fenced(
                        f"effect {key!r} was not started, since its `async with` block has ended",
                        "await every effect inside the block",
                    )
                yield
            finally:
                _enclosing.set(enclosing)
                thread_turn.release()
                del self._under_way[over]
                over.set_result(None)

    def _submit(self, job: _Job) -> "asyncio.Future[Any]":
        """Queue a job. Those queued in one round of the loop, or during a batch, go together."""
        future = self._loop.create_future()
        self._jobs[future] = job
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._start_batch)
        return future

    def _start_batch(self) -> None:
        # Callbacks, not a task: a loop that shuts down cancels every task.
        jobs, self._jobs = self._jobs, {}
        self._is_busy = bool(jobs)
        if jobs:
            batch = self._loop.run_in_executor(self._thread, self._do_batch, [*jobs.values()])
            batch.add_done_callback(partial(self._end_batch, list(jobs)))

    def _end_batch(
        self, futures: "list[asyncio.Future[Any]]", batch: "asyncio.Future[list[object]]"
    ) -> None:
        failure = batch.exception()
        for number, future in enumerate(futures):
            outcome = failure or batch.result()[number]
            if isinstance(outcome, OSError):
                future.set_exception(disk_error(outcome))
            elif isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        self._loop.call_soon(self._start_batch)

    def _do_batch(self, jobs: list[_Job]) -> list[object]:
        """Do the jobs, and return each one's result or error."""
        if writes := [job for job in jobs if isinstance(job, Write)]:
            assert self._session is not None
            _write_all(self._session, writes)
        outcomes: list[object] = []
        for job in jobs:
            try:
                outcomes.append(job.error if isinstance(job, Write) else job())
            except Exception as error:
                outcomes.append(error)
        return outcomes


def _write_all(session: Session, writes: list[Write]) -> None:
    """Append the events with one sync and at most one push. A write that fails gets its `error`."""
    session.append_each(writes)
    written = [write for write in writes if not write.error]
    try:
        if starts := [write for write in written if isinstance(write.facts[-1], _STARTING)]:
            effects.confirm(session, starts)
        session.push_if_urgent()
    except Exception as failure:
        for write in written:
            write.error = failure


def _stopping_safely(function: Callable[[], object]) -> object:
    try:
        return function()
    except StopIteration as error:  # a future cannot hold one, and would never end
        raise RuntimeError("the function raised StopIteration") from error
