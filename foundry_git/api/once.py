"""`Store.once`: a Python function as the work of a key."""

from collections.abc import Callable
from typing import Any

from foundry_git.api.effect_call import Answer, EffectCall
from foundry_git.base.reporter import Reporter
from foundry_git.plan.once import EFFECT, clean_key
from foundry_git.programs.once import Work, once
from foundry_git.runs.runs import Runs
from foundry_git.sharing.session import Session
from foundry_git.store import effects
from foundry_git.store.effect_events import EffectCompleted


class _Function(Work):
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
        idempotent: bool,
    ) -> None:
        self._call, self._function, self._probe = call, function, probe
        self.request, self.has_probe, self.idempotent = call.request, probe is not None, idempotent

    def probe(self, session: Session) -> effects.Found | bool | None:
        assert self._probe is not None
        return self._call.ask(self._probe)

    def act(self, session: Session) -> EffectCompleted:
        result = self._call.act(session, EFFECT, self._function)
        return effects.completion(EFFECT, result, by="controller")


def call_once(
    runs: Runs,
    key: str,
    function: Callable[[], object],
    *,
    remote: str | None,
    local: bool,
    request: Any,
    probe: Callable[[], Answer] | None,
    idempotent: bool,
    wait_s: float,
    returns: Any,
) -> Any:
    call = EffectCall(clean_key(key)[:80], request, returns)
    call.check_functions(function, probe, may_be_async=False)
    work = _Function(call, function, probe, idempotent)
    done = once(runs, key, work, remote=remote, local=local, wait_s=wait_s, reporter=Reporter())
    return call.value(done.result)
