"""The FastAPI application: its routes, its middleware, and the handlers of the small routes."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from omni_serve.server import playground
from omni_serve.server.client_secrets import SecretSealer
from omni_serve.server.errors import ErrorBody, to_api_error
from omni_serve.server.middleware import RequestMiddleware
from omni_serve.server.openai import transcriptions, voices
from omni_serve.server.openai.chat import create_chat_completion
from omni_serve.server.openai.speech import create_speech
from omni_serve.server.realtime.http_routes import create_client_secret, refuse_webrtc_call
from omni_serve.server.realtime.route import realtime
from omni_serve.server.request_body import JsonRoute
from omni_serve.server.service import Service
from omni_serve.server.speech.batch import create_batch
from omni_serve.server.speech.socket import speech_socket


def create_app(service: Service) -> FastAPI:
    # There is no /docs, because that page loads scripts from the internet.
    app = FastAPI(title="omni-serve", version="1", docs_url=None, redoc_url=None)
    app.state.service = service
    app.state.secret_sealer = SecretSealer(service.options.api_key)
    _add_api_routes(app)
    _add_status_routes(app, service)
    app.include_router(playground.router)

    # FastAPI would answer these two in a shape of its own. All others reach RequestMiddleware.
    app.add_exception_handler(RequestValidationError, _answer_error)
    app.add_exception_handler(HTTPException, _answer_error)
    app.add_middleware(RequestMiddleware, service=service)
    if service.options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.options.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def _add_api_routes(app: FastAPI) -> None:
    add_route = partial(
        app.router.add_api_route,
        response_class=Response,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    post_json = partial(add_route, methods=["POST"], route_class_override=JsonRoute)
    post_json("/v1/audio/speech", create_speech)
    post_json("/v1/audio/speech/batch", create_batch)
    post_json("/v1/chat/completions", create_chat_completion)
    post_json("/v1/realtime/client_secrets", create_client_secret)
    for path in ("/v1/realtime/calls", "/v1/realtime/calls/{call_id}/{action}"):
        add_route(path, refuse_webrtc_call, methods=["POST"], include_in_schema=False)

    post_audio = partial(add_route, methods=["POST"], openapi_extra=transcriptions.OPENAPI)
    post_audio("/v1/audio/transcriptions", transcriptions.create_transcription)
    post_audio("/v1/audio/translations", transcriptions.create_translation)

    app.router.add_api_route("/v1/audio/voices", voices.list_voices)
    add_route(
        "/v1/audio/voices", voices.create_voice, methods=["POST"], openapi_extra=voices.OPENAPI
    )
    add_route("/v1/audio/voices/{name:path}", voices.delete_voice, methods=["DELETE"])

    app.router.add_websocket_route("/v1/audio/speech/stream", speech_socket)
    app.router.add_websocket_route("/v1/realtime", realtime)


def _add_status_routes(app: FastAPI, service: Service) -> None:
    """Add the routes that need no API key. They must show nothing that a client has stored."""
    omni = service.omni
    model = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "omni-serve",
    }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        """Every name stands for the one pipeline."""
        return model

    @app.get("/v1/audio/models")
    async def list_audio_models() -> dict[str, Any]:
        return {"models": [model] if "audio" in omni.outputs else []}

    @app.get("/health")
    async def health() -> Response:
        report = omni.health()
        if service.draining.is_set():
            report["status"] = "draining"
        can_serve = report["status"] in ("ok", "degraded")
        return JSONResponse(report, 200 if can_serve else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = omni.metrics() + service.metrics.render()
        return Response(text, media_type="text/plain; version=0.0.4")


async def _answer_error(request: Request, error: Exception) -> Response:
    return to_api_error(error, request.scope["request_id"]).response()
