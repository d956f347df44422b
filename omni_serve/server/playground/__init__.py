"""The page at `/`: its files, and the internal routes that only it uses."""

import time
from pathlib import Path

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from omni_serve.pipeline.plugins import load_engine
from omni_serve.runtime.request_state import HEALTHY_STATES
from omni_serve.server.middleware import check_host, check_key
from omni_serve.server.openai.voices import confirm_draft
from omni_serve.server.service import Service
from omni_serve.voices.registry import VoiceRegistry

STATIC = Path(__file__).with_name("static")

# Not from `mimetypes`: it follows the system's settings, and browsers refuse a mistyped module.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {path.name: path for path in STATIC.iterdir() if path.suffix in _MEDIA_TYPES}

_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_NO_STORE = {"cache-control": "no-store"}

router = APIRouter(include_in_schema=False)
router.add_api_route("/playground/drafts/{draft_id}", confirm_draft, methods=["POST"])


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    """Serve the page. It needs no key, so that it can ask for one."""
    return static_file("index.html")


@router.get("/playground/static/{name}")
def static_file(name: str) -> Response:
    """Serve one of the page's own files, and nothing else on the disk."""
    path = _FILES.get(name)
    if path is None:
        raise HTTPException(404, "the playground has no such file")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


@router.get("/playground/state")
async def state(request: Request) -> Response:
    """Describe the pipeline, and under `live` what each stage is doing now."""
    service = _authorize(request)
    activity = service.omni.activity()
    now = time.monotonic()
    live = {}
    for stage in service.omni.health()["stages"]:
        states = [replica["state"] for replica in stage["replicas"]]
        live[stage["name"]] = {
            "replicas": states,
            "healthy": sum(state in HEALTHY_STATES for state in states),
            "batches": activity.batches(stage["name"], now),
        }
    report = {
        "pipeline": _describe_pipeline(service),
        "live": live,
        "draining": service.draining.is_set(),
    }
    return JSONResponse(report, headers=_NO_STORE)


@router.get("/playground/timeline")
async def timeline(request: Request, id: str, heard: str | None = None) -> Response:
    """Show one request's steps. Only its caller knows its id, and no route lists the ids."""
    activity = _authorize(request).omni.activity()
    return JSONResponse(activity.timeline(id, heard, time.monotonic()), headers=_NO_STORE)


def _authorize(request: Request) -> Service:
    service: Service = request.app.state.service
    check_host(request.headers, service.options)
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    return service


def _describe_pipeline(service: Service) -> dict[str, object]:
    omni = service.omni
    pipeline = omni.pipeline
    stages = [
        {
            "name": name,
            "engine": _without_folder(stage.engine),
            "model": stage.model and _without_folder(stage.model),
            "source": stage.input.source,
            "max_batch_size": stage.max_batch_size,
        }
        for name, stage in pipeline.stages.items()
    ]
    audio_stages = [pipeline.stages[name] for name in pipeline.stages_with_output("audio")]
    times_words = all("words" in load_engine(stage.engine).declare(stage) for stage in audio_stages)
    registry = omni.voice_registry
    return {
        "model": service.model_name,
        "stages": stages,
        "voices": _distinct_voices(registry),
        "deletable_voices": [voice.metadata.name for voice in registry.stored if voice.uploaded],
        "needs_voice": not registry.can_speak(None),
        "clones": "recording" in registry.kinds,
        "stores": pipeline.voices_dir is not None,
        "hears": "audio" in omni.prompts,
        "transcribes": "transcript" in omni.outputs,
        "thinks": bool(pipeline.tasks.chat) and "messages" in omni.prompts,
        "speaks": "audio" in omni.outputs,
        "times_words": times_words,
    }


def _without_folder(name: str) -> str:
    """Shorten an absolute path to its last part, so that clients learn no folder of the server."""
    if Path(name).is_absolute():
        return Path(name).name
    return name


def _distinct_voices(registry: VoiceRegistry) -> list[str]:
    """One name for each voice, with the default first. The engine's name wins over an alias."""
    pipeline = registry.pipeline
    offered = registry.names
    if not registry.can_speak(None):  # The YAML may name a voice that is yet to be stored.
        offered = [name for name in offered if registry.can_speak(name)]
    engine_names = [name for name in offered if name not in pipeline.voices]
    presets = registry.abilities(registry.default_branch).voices
    default = pipeline.default_voice or next(iter(presets or engine_names), None)
    name_by_voice: dict[str | None, str] = {}
    for name in [*engine_names, *offered]:
        voice = pipeline.voices.get(name, name) or default
        name_by_voice.setdefault(voice, name)
    default_first = sorted(name_by_voice, key=lambda voice: voice != default)
    return [name_by_voice[voice] for voice in default_first]
