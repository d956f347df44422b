"""The page at `/`: its files, and the two internal routes that it draws the pipeline from."""

import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from omni_serve.pipeline.plugins import load_engine
from omni_serve.runtime.observe.activity import Activity
from omni_serve.server.middleware import check_host, check_key
from omni_serve.server.service import Service

STATIC = Path(__file__).with_name("static")

# Not from `mimetypes`: it follows the system's settings, and browsers refuse a mistyped module.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {path.name: path for path in STATIC.iterdir() if path.suffix in _TYPES}

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return file("index.html")


@router.get("/playground/static/{name}")
def file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, "the playground has no such file")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


@router.get("/playground/state")
async def state(request: Request) -> Response:
    """What the pipeline is and can do, and under `live` what each stage is doing."""
    service, activity = _open(request)
    omni, now = service.omni, time.monotonic()
    stages = [
        {
            "name": name,
            "engine": _short(stage.engine),
            "model": stage.model and _short(stage.model),
            "source": stage.input.source,
            "max_batch_size": stage.max_batch_size,
        }
        for name, stage in omni.pipeline.stages.items()
    ]
    live = {
        stage["name"]: {
            "replicas": [replica["state"] for replica in stage["replicas"]],
            "batches": activity.batches(stage["name"], now),
        }
        for stage in omni.health()["stages"]
    }
    pipeline = {
        "model": service.model_name,
        "stages": stages,
        "voices": _voices(service),
        "clones": "recording" in omni.voice_registry.kinds,
        "stores": omni.pipeline.voices_dir is not None,
        "hears": "audio" in omni.prompts,
        "transcribes": "transcript" in omni.outputs,
        "thinks": bool(omni.pipeline.tasks.chat) and "messages" in omni.prompts,
        "speaks": "audio" in omni.outputs,
        "times_words": all(
            "words" in load_engine(stage.engine).declare(stage)
            for stage in (omni.pipeline.stages[name] for name in omni.pipeline.giving("audio"))
        ),
    }
    return _fresh({"pipeline": pipeline, "live": live})


@router.get("/playground/timeline")
async def timeline(request: Request, id: str, heard: str | None = None) -> Response:
    """One request by its id, which only its caller knows. There is no list of them."""
    _, activity = _open(request)
    return _fresh(activity.timeline(id, heard, time.monotonic()))


def _open(request: Request) -> tuple[Service, Activity]:
    service: Service = request.app.state.service
    check_host(request.headers, service.options)
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    return service, service.omni.activity()


def _fresh(body: Any) -> Response:
    return JSONResponse(body, headers={"cache-control": "no-store"})


def _short(name: str) -> str:
    """A client has no business with the server's folders."""
    return Path(name).name if Path(name).is_absolute() else name


def _voices(service: Service) -> list[str]:
    """One name for each distinct voice, the engine's own if it is on offer, the default first."""
    pipeline, offered = service.omni.pipeline, service.omni.voices
    own = [name for name in offered if name not in pipeline.voices]
    default = pipeline.default_voice or next(iter(own), None)
    names: dict[str | None, str] = {}
    for name in [*own, *offered]:
        names.setdefault(pipeline.voices.get(name, name) or default, name)
    return [names[voice] for voice in sorted(names, key=lambda voice: voice != default)]
