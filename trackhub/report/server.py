"""The web server of `trackhub serve`. It only reads, and only for whoever has its token."""

import secrets
from collections.abc import Callable
from typing import TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from trackhub.report.access import LOOPBACK, Access
from trackhub.report.live import CurveRequest, Library
from trackhub.report.media import script_json
from trackhub.report.opening import ItemRequest, describe_record, media_type_of
from trackhub.report.template import fill_template

# Any port is allowed, since a tunnel may end on another.
_OWN_HOSTS = (LOOPBACK, "localhost", "[::1]")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

Asked = TypeVar("Asked")
Endpoint = Callable[[Request], Response]


def create_app(library: Library, access: Access) -> Starlette:
    """Return the application. The token travels in each address: a cookie would go to every port of the host."""

    def page(request: Request) -> Response:
        content = script_json({"served": True, "key": list(access.key)})
        return HTMLResponse(fill_template("trackhub", content, is_served=True))

    def state(request: Request) -> Response:
        return _json(library.state(_question(request, int)))

    def curves(request: Request) -> Response:
        return Response(library.curves(_question(request, CurveRequest)), media_type="application/octet-stream")

    def details(request: Request) -> Response:
        return _json(library.details(_question(request, list[int])))

    def extremes(request: Request) -> Response:
        return _json(library.extremes(_question(request, list[int])))

    def item(request: Request) -> Response:
        question = _question(request, ItemRequest)
        record = library.record(question)
        return _json(record and describe_record(record, question.first))

    def file(request: Request) -> Response:
        record = library.record(_question(request, ItemRequest))
        media_type = record and media_type_of(record)
        if not media_type:
            return PlainTextResponse("The run has no such file now.", 404)
        # Players ask for ranges of bytes, which compression would shift.
        return FileResponse(record.path, media_type=media_type, headers={"Content-Encoding": "identity"})

    def console(request: Request) -> Response:
        return _json(library.console(*_question(request, tuple[int, int | None])))

    answers = (state, curves, extremes, details, item, file, console)
    endpoints = {"/": page, **{f"/{endpoint.__name__}": endpoint for endpoint in answers}}
    routes = [Route(path, _guarded(endpoint, access)) for path, endpoint in endpoints.items()]
    app = Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=1)])
    app.router.redirect_slashes = False
    return app


def create_server(app: Starlette) -> uvicorn.Server:
    """Return a server to `run` on a socket. It keeps no log of requests, whose addresses hold the token."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", timeout_graceful_shutdown=2)
    return uvicorn.Server(config)


def _guarded(endpoint: Endpoint, access: Access) -> Endpoint:
    def answer(request: Request) -> Response:
        host = request.headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        if (name if port.isdigit() else host) not in _OWN_HOSTS:
            return PlainTextResponse("trackhub answers only at localhost; from elsewhere, use an ssh tunnel.", 403)
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), access.token.encode()):
            advice = "Open the whole address that `trackhub serve` printed, with its token."
            return PlainTextResponse(advice, 403, {"Trackhub-Salt": access.salt})
        try:
            response = endpoint(request)
        except msgspec.DecodeError as error:
            return PlainTextResponse(f"The request is malformed: {error}", 400)
        response.headers.update(_HEADERS)
        return response

    return answer


def _question(request: Request, form: type[Asked]) -> Asked:
    return msgspec.json.decode(request.query_params.get("ask", ""), type=form)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
