"""`resolve`: settling an effect in doubt on a person's word."""

import os

from foundry_git.base.errors import ArtifactConflict, NotFound
from foundry_git.base.text import did_you_mean
from foundry_git.engine.steps.land import finish_landing
from foundry_git.plan.kinds.publish import PredecessorSet, Publish
from foundry_git.plan.once import is_once
from foundry_git.plan.schedule import next_action
from foundry_git.plan.state import State
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.secrets.secrets import refuse_typed_secrets
from foundry_git.sharing.open_run import Opened, open_run, with_token
from foundry_git.sharing.revisions import revisions_on
from foundry_git.store import effects
from foundry_git.store.effect_events import EffectAbandoned, RunVouched, completion_conflict
from foundry_git.store.events import Fact, RunFinished
from foundry_git.store.state import NEVER_STARTED
from foundry_git.store.witness import Witness


def resolve_effect(
    runs: Runs, run_id: str, key: str, result: str | None, *, token: int | None, remote: str | None
) -> State:
    """Settle an effect on a person's word: done with `result`, or else free to be tried again."""
    refuse_inside_step(runs.repo, "resolve an effect")
    effects.check_key(key)
    session = None if token is None else with_token(runs, run_id, token)
    opened = (
        Opened(runs, session.state, session.remote) if session else open_run(runs, run_id, remote)
    )
    facts = _resolution(opened, key, result)
    if not facts:
        return opened.flush()
    if result is not None and is_once(opened.state.plan) and not opened.state.head.outcome:
        facts.append(RunFinished("succeeded"))  # that was all that it had to do
    if session is None:
        with opened.acquire_lease() as session:
            finish_landing(runs.repo, session.state)
            session.release(*facts)
    else:
        finish_landing(runs.repo, session.state)
        session.append(*facts)
        session.flush_and_push()
    if isinstance(facts[0], RunVouched) and not session.remote:
        session.witness.vouch(session.head)
    return session.state


def _not_done(opened: Opened, key: str, who: str) -> list[Fact]:
    """Return the events for `--retry`. In a copied store, it vouches for the whole run."""
    runs, state, _ = opened
    head, why = state.head, "a person said that it did not happen"
    doubted = [name for name, held in head.reserved.items() if held.nonce == NEVER_STARTED]
    # A plan's later effects wait for this one. A program's need not, so its word must be asked for.
    speaks_for_all = key in doubted or not state.plan.is_external or is_once(state.plan)
    if not (speaks_for_all and Witness(runs.repo, runs.ledger, head.id).is_copy(head)):
        return [EffectAbandoned(key, why, who)]
    freed = [*(name for name in doubted if name != key), key]
    return [RunVouched(who), *(EffectAbandoned(name, why, who) for name in freed)]


def _resolution(opened: Opened, key: str, result: str | None) -> list[Fact]:
    runs, state, remote = opened
    head, who, step = state.head, str(runs.repo.identity), state.plan.step(key)
    if known := runs.ledger.completion(head.id, key):
        if result == effects.recorded(runs.ledger, head.id, key, None):
            return []
        raise completion_conflict(state, key, known)
    if key in head.reserved:
        if result is not None:
            completion = effects.completion(key, result, by=who)
            texts = {"the result": os.fsencode(result)}
            refuse_typed_secrets(runs.repo, state.plan, head.base, texts)
            return [completion]
        return _not_done(opened, key, who)
    conflict = head.blocked_by and head.blocked_by.code == ArtifactConflict.code
    its_turn = step in next_action(state.plan, head).steps
    if result is None and conflict and its_turn and isinstance(step, Publish):
        latest = revisions_on(runs.repo, "artifact", step.artifact, remote).latest()
        return [PredecessorSet(step.artifact, latest.digest if latest else None)]
    if result is None:  # is it a repeated call? The first one's push may have failed
        match opened.last_fact():
            case EffectAbandoned() as last if last.key == key:
                return []
            case PredecessorSet(artifact) if (
                isinstance(step, Publish) and step.artifact == artifact
            ):
                return []
    raise NotFound(
        f"run {head.id} has no effect {key!r} in doubt",
        f"{did_you_mean(key, head.reserved)}see git foundry status {head.id}",
    )
