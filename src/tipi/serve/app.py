"""The application: its routes, behind one gate that checks callers, times and reports errors."""

import logging
from collections.abc import Awaitable, Callable
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tipi.common.errors import TipiError
from tipi.serve.access import check_caller
from tipi.serve.classifier import Classifier
from tipi.serve.intake import Intake
from tipi.serve.limits import Refusal
from tipi.serve.metrics import Metrics
from tipi.serve.routes import protocol_routes, stream_routes
from tipi.serve.streams import Streams

log = logging.getLogger(__name__)

_PROBES = ("/v2/health/live", "/v2/health/ready")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def create_app(
    classifier: Classifier, streams: Streams, intake: Intake, token: str | None
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(streams, intake)

    app.include_router(stream_routes(classifier, streams, intake))
    # A proxy does not read bodies, so the protocol is also served under the stream's own path.
    for prefix in ("", "/streams/{stream}"):
        app.include_router(protocol_routes(classifier, streams, intake), prefix=prefix)

    @app.get("/metrics", name="metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.middleware("http")
    async def gate(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        start = perf_counter()
        try:
            if request.scope["path"] not in _PROBES:
                check_caller(request.headers, token)
            response = await proceed(request)
        except TipiError as error:
            response = _error(error.status if isinstance(error, Refusal) else 400, str(error))
        except Exception:
            log.exception("a request failed")
            response = _error(500, "the server failed; see its log")
        route = getattr(request.scope.get("route"), "name", "other")
        metrics.latency.labels(route, response.status_code).observe(perf_counter() - start)
        return response

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no route {request.method} {request.scope['path']}; see docs/serve.md"
        return _error(error.status_code, message)

    @app.exception_handler(RequestValidationError)
    async def bad_option(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _error(400, f"{first['loc'][-1]}: {first['msg']}")

    return app


def _error(status: int, message: str) -> Response:
    """The protocol's form of error, which every route uses."""
    return JSONResponse({"error": message}, status, _HEADERS.get(status))
