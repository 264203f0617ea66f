import asyncio
import re
import subprocess
import sys
import threading
from functools import partial

import pytest

from foundry_git import Done, NotDone, Store
from foundry_git.api import async_effects
from foundry_git.base import failpoints
from foundry_git.base.errors import RemoteUnavailable
from foundry_git.git.remote import Remote
from foundry_git.sharing.session import Session
from foundry_git.store.database import Database
from tests.helpers import TIMEOUT_S
from tests.outside_programs import needs
from tests.store.support import RUN, ledger_lines, refused


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT_S))


async def never():
    raise AssertionError("it was called")


async def give(value):
    return value


async def until(event):
    """Wait for a thread's event."""
    assert await asyncio.to_thread(event.wait, TIMEOUT_S)


async def cancelled(task):
    with pytest.raises(asyncio.CancelledError):
        await task


class Hanging:
    def __init__(self):
        self.started, self.go_on = asyncio.Event(), asyncio.Event()

    async def act(self):
        self.started.set()
        await self.go_on.wait()
        return "late"


@pytest.fixture
def slow_commit(monkeypatch):
    """`slow_commit(n)` holds the nth commit from then on. It gives two events: reached, go on."""

    def hold(number):
        reached, go_on, seen = threading.Event(), threading.Event(), []

        def reach(name):
            seen.append(name)
            if name == "ledger.before" and seen.count(name) == number:
                reached.set()
                assert go_on.wait(TIMEOUT_S)

        monkeypatch.setattr(failpoints, "reach", reach)
        return reached, go_on

    return hold


def test_effects_run_together_share_commits_and_replay(store, runs, monkeypatch):
    points = []

    async def program(function):
        async with store.control(RUN) as controller:
            points.clear()
            calls = (controller.effect_async(f"k{n}", partial(function, n)) for n in range(32))
            results, commits = await asyncio.gather(*calls), points.count("ledger.committed")
            await asyncio.to_thread(controller.finish)
            with refused("USAGE", "has ended"):
                await controller.effect_async("new", never)
            return results, commits

    async def meet(number, barrier=asyncio.Barrier(32)):  # noqa: B008
        await barrier.wait()
        return number

    monkeypatch.setattr(failpoints, "reach", points.append)
    results, commits = run(program(meet))
    assert results == list(range(32)) and 2 <= commits <= 4
    assert run(program(lambda _: never())) == (results, 0)
    assert runs.verified(RUN).head.outcome == "succeeded"


def test_the_loop_never_touches_the_store(project, monkeypatch):
    project.add_origin()
    threads, rows, start = set(), Database.rows, subprocess.Popen.__init__

    def noting(function):
        return lambda *args, **keys: threads.add(threading.get_ident()) or function(*args, **keys)

    async def program(store):
        for _ in range(2):  # the second only replays
            async with store.control("shared") as controller:
                assert await controller.effect_async("async", partial(give, 1), probe=NotDone) == 1
                assert await controller.effect_async("plain", noting(lambda: 2)) == 2
                assert await controller.effect_async("lambda", lambda: give(3)) == 3
                await asyncio.to_thread(controller.finish)

    with Store.open(project.path) as store:
        store.create_run("Import", run_id="shared", remote="origin")
        monkeypatch.setattr(Database, "rows", noting(rows))
        monkeypatch.setattr(subprocess.Popen, "__init__", noting(start))
        run(program(store))
        assert threads and threading.get_ident() not in threads


def test_nothing_starts_or_returns_before_its_commit(store, slow_commit):
    async def program():
        async with store.control(RUN) as controller:
            for commit, calls_by_then in ((1, []), (2, [1])):
                (reached, go_on), calls = slow_commit(commit), []
                effect = controller.effect_async(f"k{commit}", partial(calls.append, 1))
                task = asyncio.create_task(effect)
                await until(reached)
                await asyncio.sleep(0.02)
                assert (calls, task.done()) == (calls_by_then, False)
                go_on.set()
                await task

    run(program())


def test_the_lease_is_renewed_during_a_long_effect(store, runs):
    async def wait_for_renewals():
        while b"".join(ledger_lines(runs)).count(b"lease.renewed") < 2:
            await asyncio.sleep(0.01)

    async def program():
        async with store.control(RUN, ttl_s=0.1) as controller:
            await controller.effect_async("long", wait_for_renewals)

    run(program())


def test_a_cancelled_task_leaves_its_effect_in_doubt(store):
    async def program():
        async with store.control(RUN) as controller:
            task = asyncio.create_task(controller.effect_async("charge", (work := Hanging()).act))
            await work.started.wait()
            task.cancel()
            await cancelled(task)
            assert store.get_run(RUN).in_doubt == ("charge",)
            with refused("EFFECT_IN_DOUBT", "it was cancelled"):
                await controller.effect_async("charge", never)
            assert await controller.effect_async("charge", never, probe=partial(give, Done(7))) == 7

    run(program())


@pytest.mark.parametrize(("commit", "result"), [(1, "second"), (2, "first")])
def test_a_cancellation_during_a_write_loses_nothing(store, slow_commit, commit, result):
    store.create_run("A job", run_id=RUN, local=True)  # or its first write is for the look

    async def program():
        async with store.control(RUN) as controller:
            reached, go_on = slow_commit(commit)
            task = asyncio.create_task(controller.effect_async("k", partial(give, "first")))
            await until(reached)
            for _ in range(2):
                task.cancel()
                await asyncio.sleep(0)
            go_on.set()
            await cancelled(task)
            return await controller.effect_async("k", partial(give, "second"))

    assert run(program()) == result


def test_a_function_in_a_thread_is_recorded_though_its_task_is_cancelled(store):
    started, go_on = threading.Event(), threading.Event()

    async def program():
        async with store.control(RUN) as controller:
            effect = controller.effect_async("k", lambda: started.set() or go_on.wait(TIMEOUT_S))
            task = asyncio.create_task(effect)
            await until(started)
            task.cancel()
            await asyncio.sleep(0.02)
            go_on.set()
            await cancelled(task)
            assert await controller.effect_async("k", never) is True

    run(program())


def test_a_cancellation_while_the_lease_is_taken_gives_it_back(store, slow_commit):
    async def block():
        async with store.control(RUN):
            await never()

    async def program():
        reached, go_on = slow_commit(1)
        task = asyncio.create_task(block())
        await until(reached)
        task.cancel()
        await asyncio.sleep(0)
        go_on.set()
        await cancelled(task)

    run(program())
    assert store.get_run(RUN).lease is None


def test_when_one_fails_those_under_way_are_recorded_and_no_more_start(store, runs, monkeypatch):
    monkeypatch.setattr(async_effects, "MOST_AT_ONCE", 3)
    work, calls = Hanging(), []

    async def fail():
        asyncio.get_running_loop().call_later(0.1, work.go_on.set)
        raise ConnectionError("password=hunter2")

    async def program():
        with pytest.raises(ConnectionError):
            async with store.control(RUN) as controller:
                functions = {"fails": fail, **dict.fromkeys("abcd", work.act)}
                calls.extend(
                    asyncio.create_task(controller.effect_async(*i)) for i in functions.items()
                )
                await asyncio.gather(*calls)
        return await asyncio.gather(*calls, return_exceptions=True)

    outcomes = run(program())
    assert outcomes[1:3] == ["late", "late"] and outcomes[-1].code == "FENCED"
    assert (store.get_run(RUN).status, store.get_run(RUN).in_doubt) == ("interrupted", ("fails",))
    assert b"hunter2" not in b"".join(ledger_lines(runs))


def test_a_cancelled_block_cancels_its_effects_and_releases_the_lease(store):
    work, tasks = Hanging(), []

    async def block():
        async with store.control(RUN) as controller:
            tasks.append(asyncio.create_task(controller.effect_async("charge", work.act)))
            await asyncio.Future()

    async def program():
        task = asyncio.create_task(block())
        await work.started.wait()
        task.cancel()
        await cancelled(task)
        assert tasks[0].cancelled()

    run(program())
    assert (store.get_run(RUN).lease, store.get_run(RUN).in_doubt) == (None, ("charge",))


def test_tasks_and_threads_with_one_key_act_once_and_effects_nest(store, monkeypatch):
    monkeypatch.setattr(async_effects, "MOST_AT_ONCE", 1)
    acted = []

    async def program(controller):
        act = {"key": "k", "function": lambda: acted.append(1) or 5, "probe": NotDone}
        tasks = (controller.effect_async(**act) for _ in range(5))
        threads = (asyncio.to_thread(controller.effect, **act) for _ in range(3))
        assert await asyncio.gather(*tasks, *threads) == [5] * 8
        inner = partial(controller.effect_async, "inner", partial(give, 2))
        assert await controller.effect_async("outer", inner) == 2

    with store.control(RUN) as controller:
        run(program(controller))
        run(program(controller))  # under another loop
    assert acted == [1]


def test_one_refusal_does_not_spoil_the_others_in_its_batch(store, monkeypatch):
    monkeypatch.setattr(async_effects.limits, "OPEN_EFFECTS", 2)

    async def program():
        async with store.control(RUN) as controller:
            calls = (controller.effect_async(key, partial(give, key)) for key in "abc")
            return await asyncio.gather(*calls, return_exceptions=True)

    *done, refusal = run(program())
    assert (done, refusal.code) == (["a", "b"], "LIMIT_EXCEEDED")


def test_on_a_shared_run_a_batch_is_one_push_and_without_it_nothing_starts(project, monkeypatch):
    project.add_origin()
    pushes, push = [], Remote.push

    def down(_):
        raise RemoteUnavailable("the network is down")

    async def program(store):
        async with store.control("shared") as controller:
            with monkeypatch.context() as patch:
                patch.setattr(Session, "_send", down)
                calls = (controller.effect_async(f"k{n}", never) for n in range(20))
                failures = await asyncio.gather(*calls, return_exceptions=True)
            assert {error.code for error in failures} == {"REMOTE_UNAVAILABLE"}
            monkeypatch.setattr(Remote, "push", lambda *a, **k: pushes.append(1) or push(*a, **k))
            await asyncio.gather(
                *(controller.effect_async(f"k{n}", partial(give, n)) for n in range(20))
            )
            assert len(pushes) == 2

    with Store.open(project.path) as store:
        store.create_run("Import", run_id="shared", remote="origin")
        run(program(store))


def test_a_coroutine_in_place_of_its_function_reserves_nothing(store):
    async def program():
        async with store.control(RUN) as controller:
            with refused("USAGE", "not a function"):
                await controller.effect_async("k", never())
        with refused("NOT_FOUND"):
            async with store.control("jab"):
                pass

    run(program())
    assert store.get_run(RUN).in_doubt == ()


PROGRAM = """
import asyncio, sys
from foundry_git import Store

async def nothing(): pass

async def main(count):
    with Store.open() as store:
        async with store.control(store.create_run("Count").id) as controller:
            async def worker(first):
                for number in range(first, count, 32):
                    await controller.effect_async(str(number), nothing)
            await asyncio.gather(*map(worker, range(32)))

asyncio.run(main(int(sys.argv[1])))
"""


@pytest.mark.slow
@needs("strace")
def test_32_at_a_time_take_under_half_a_sync_each(project, tmp_path):
    trace = tmp_path / "trace"
    strace = ("strace", "-fo", trace, "-etrace=fsync,fdatasync")
    subprocess.run([*strace, sys.executable, "-c", PROGRAM, "640"], cwd=project.path, check=True)
    assert 40 <= len(re.findall(r"sync\(", trace.read_text())) < 320
