"""The routes, and the small ones' handlers."""

import time
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from omni_serve.server import playground
from omni_serve.server.errors import explain
from omni_serve.server.middleware import Tracked, WorkRoute
from omni_serve.server.openai import voices
from omni_serve.server.openai.chat import create_chat_completion
from omni_serve.server.openai.speech import create_speech
from omni_serve.server.openai.transcriptions import (
    OPENAPI,
    create_transcription,
    create_translation,
)
from omni_serve.server.realtime.route import realtime
from omni_serve.server.schemas import ErrorBody
from omni_serve.server.service import Options, Service
from omni_serve.server.speech.batch import create_batch
from omni_serve.server.speech.socket import speech_socket

if TYPE_CHECKING:
    from omni_serve.client.api import AsyncOmni


def create_app(omni: "AsyncOmni", options: Options) -> FastAPI:
    # No /docs: its page loads scripts from the internet.
    app = FastAPI(title="omni-serve", version="1", docs_url=None, redoc_url=None)
    service = app.state.service = Service(omni, options)
    model = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "omni-serve",
    }

    post = partial(
        app.router.add_api_route,
        methods=["POST"],
        response_class=Response,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    post("/v1/audio/speech", create_speech, route_class_override=WorkRoute)
    post("/v1/chat/completions", create_chat_completion, route_class_override=WorkRoute)
    post("/v1/audio/transcriptions", create_transcription, openapi_extra=OPENAPI)
    post("/v1/audio/translations", create_translation, openapi_extra=OPENAPI)
    app.router.add_api_route("/v1/audio/voices", voices.list_voices)
    post("/v1/audio/voices", voices.create_voice, openapi_extra=voices.OPENAPI)
    post("/v1/audio/voices/{name:path}", voices.delete_voice, methods=["DELETE"])
    post("/v1/audio/speech/batch", create_batch, route_class_override=WorkRoute)
    app.router.add_websocket_route("/v1/audio/speech/stream", speech_socket)
    app.router.add_websocket_route("/v1/realtime", realtime)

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
        body = omni.health()
        return JSONResponse(body, 200 if body["status"] in ("ok", "degraded") else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(omni.metrics(), media_type="text/plain; version=0.0.4")

    app.include_router(playground.router)

    # FastAPI answers these two itself, in its own shape. All others reach Tracked.
    async def refuse(request: Request, error: Exception) -> Response:
        return explain(error, request.scope["request_id"]).response()

    app.add_exception_handler(RequestValidationError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    app.add_middleware(Tracked, options=options)
    if options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app
