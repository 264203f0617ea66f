"""The front page: what needs a person, what is under way and what has just ended; or a search."""

import time
from functools import partial

from starlette.responses import Response

from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.review import inbox
from foundry_git.web import actions
from foundry_git.web.site import Notice, Visit

_ROWS, _FOUND = 200, 50
_AGES_S = 15  # how stale "3 min" may get


def show(visit: Visit, notice: Notice | None = None) -> Response:
    runs, shared = visit.runs, visit.site.shared
    version = f"{inbox.fingerprint(runs)} {shared.readings} {time.time() // _AGES_S:.0f}"
    if visit.query.get("unless") == version:
        return Response(status_code=204)
    trouble = Notice(warnings=[*shared.notice.warnings], error=shared.notice.error)
    text = visit.query.get("q", "").strip()
    page = partial(
        visit.page, version=version, notice=notice, trouble=trouble, text=text, most_rows=_ROWS
    )
    if text:
        found = inbox.search(runs, text, shared.latest, limit=_FOUND + 1)
        return page("front.html", found=found[:_FOUND], has_more=len(found) > _FOUND)
    overview = inbox.overview(runs, shared.latest, trouble)
    # A run that only waits to be landed is listed once, in the queue.
    ready = {one.run.id for one in overview.needs_person if one.run.needs == "resume"}
    to_land = [one.run.id for one in overview.queue if one.run.id in ready]
    return page(
        "front.html",
        overview=overview,
        needs_person=[one for one in overview.needs_person if one.run.id not in to_land],
        to_land=to_land,
        has_profile=not runs.repo.checkout or (runs.repo.checkout / PROFILES_PATH).exists(),
    )


def act(visit: Visit) -> Response:
    run_ids = visit.form.get("runs", "").split()
    for run_id in run_ids:
        visit.site.shared.fetch(visit.runs, run_id)
    return show(visit, actions.land_runs(visit.runs, run_ids))
