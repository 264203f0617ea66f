"""The page's addresses, and the one place that handles its errors. Only POST changes a run."""

from collections.abc import Callable
from contextlib import closing
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from foundry_git.base import limits
from foundry_git.base.errors import NotFound, Usage
from foundry_git.repair.faults import as_foundry_error
from foundry_git.review.html import stylesheet
from foundry_git.web import fragments, front_page, run_page
from foundry_git.web.site import Site, Visit

_FORM_BYTES = 1 * limits.MIB
_STATUS_BY_EXIT = {1: 409, 2: 400, 4: 409, 6: 502}

View = Callable[[Visit], Response]


def application(site: Site) -> Starlette:
    def route(method: str, path: str, view: View) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                form = await _form(request) if method == "POST" else {}
                return await run_in_threadpool(_answer, Visit(site, request, form), view)
            except Exception as raised:
                return _error_page(Visit(site, request, {}), raised)

        return Route(path, endpoint, methods=[method])

    def no_such_page(request: Request, _: Exception) -> Response:
        error = NotFound("there is no such page", "go back to the inbox")
        return _error_page(Visit(site, request, {}), error)

    routes = [
        route("GET", "/", front_page.show),
        route("POST", "/", front_page.act),
        route("GET", "/runs/{run}", run_page.show),
        route("POST", "/runs/{run}", run_page.act),
        route("GET", "/runs/{run}/logs/{step}/{attempt:int}", fragments.log_part),
        route("GET", "/diff/{old}/{new}/{file:int}/{part:int}", fragments.diff_part),
        route("GET", "/diff/{old}/{new}/{file:int}/unchanged", fragments.unchanged_lines),
        route("GET", "/download/{blob}/{name}", fragments.download),
        route("GET", "/sections.css", _shared_styles),
        Mount("/static", StaticFiles(packages=[("foundry_git.web", "static")])),
    ]
    return Starlette(routes=routes, exception_handlers={404: no_such_page})


def _shared_styles(_: Visit) -> Response:
    return Response(stylesheet("sections.css"), media_type="text/css")


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.check_size("what was sent", len(body), _FORM_BYTES, "shorten it")
    try:
        fields = parse_qsl(body.decode(), errors="strict")
    except ValueError:
        raise Usage("what was sent is not UTF-8 text", "load the page again") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


def _answer(visit: Visit, view: View) -> Response:
    with closing(visit):
        return view(visit)


def _error_page(visit: Visit, raised: Exception) -> Response:
    error = as_foundry_error(raised)
    status = 404 if isinstance(error, NotFound) else _STATUS_BY_EXIT.get(error.exit_status, 500)
    return visit.page("error.html", status, error=error)
