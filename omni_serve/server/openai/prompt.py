"""Turns OpenAI's chat request into the prompt and sampling that a pipeline takes."""

from typing import Any

from omni_serve.errors import InvalidRequest
from omni_serve.server import schemas
from omni_serve.server.media import Media
from omni_serve.server.pace import Pace
from omni_serve.server.schemas import ChatRequest, Message
from omni_serve.server.service import Service
from omni_serve.server.tools import called, offered
from omni_serve.types.prompt import not_taken
from omni_serve.types.query import flattened

_MEDIA = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}


def sampling_of(body: ChatRequest) -> dict[str, Any]:
    given = {
        "temperature": body.temperature,
        # Clients mean "the likeliest token only" by a top_p of 0, and "all" by a top_k of -1.
        "top_p": 1e-9 if body.top_p == 0 else body.top_p,
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "repetition_penalty": body.repetition_penalty,
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "stop": body.stop,
    }
    return {key: value for key, value in given.items() if value is not None}


async def prompt_of(body: ChatRequest, service: Service) -> dict[str, Any]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequest("two tools have the same name", "tools")
    prompt = offered(functions, choice if isinstance(choice, str) else choice.function)
    if body.response_format.type == "json_object":
        prompt["json_schema"] = {"type": "object"}
    elif body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            param = "response_format.json_schema"
            raise InvalidRequest(f"{param} is required with that type", param)
        prompt["json_schema"] = body.response_format.json_schema.definition
        if body.response_format.json_schema.strict and "strict_schema" in service.omni.prompts:
            prompt["strict_schema"] = True
    if body.chat_template_kwargs:
        prompt["chat_template_kwargs"] = body.chat_template_kwargs
    if not body.skip_special_tokens:
        prompt["skip_special_tokens"] = False
    media = Media(service.options, service.omni.pipeline.limits)
    prompt["messages"], pace = [], Pace()
    for index, message in enumerate(body.messages):
        prompt["messages"].append(
            await _message(message, f"messages[{index}]", service, media, pace)
        )
        await pace.rest()
    return prompt


async def _message(
    message: Message, param: str, service: Service, media: Media, pace: Pace
) -> dict[str, Any]:
    turn = message.model_dump(
        include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    if message.role == "developer":
        turn["role"] = "system"
    if isinstance(message.content, list):
        parts = [
            await _part(part, f"{param}.content[{index}]", service, media)
            for index, part in enumerate(message.content)
        ]
        turn["content"] = flattened(parts)
    elif message.audio and not message.content:
        turn["content"] = service.turns.get(message.audio.id)
        if turn["content"] is None:
            raise InvalidRequest(
                f"{param}.audio.id is unknown or has expired; send its transcript as content",
                f"{param}.audio.id",
            )
    elif message.content is None and message.role != "assistant":
        raise InvalidRequest(f"{param}.content is required", f"{param}.content")
    else:
        turn["content"] = message.content or ""
    for call in message.tool_calls:
        name, arguments = call.function.name, call.function.arguments
        written = called(call.id, name, arguments, service.omni.pipeline.limits)
        turn.setdefault("tool_calls", []).append(written)
        await pace.rest()
    return turn


async def _part(part: schemas.Part, param: str, service: Service, media: Media) -> dict[str, Any]:
    if isinstance(part, schemas.TextPart | schemas.RefusalPart):
        return {"type": "text", "text": getattr(part, part.type)}
    kind = _MEDIA[part.type]
    if kind not in service.omni.prompts:
        raise InvalidRequest(f"{param}: {not_taken(kind)}", param)
    if isinstance(part, schemas.AudioPart):
        data = await media.from_base64(part.input_audio.data, f"{param}.input_audio.data")
    else:
        data = await media.from_url(getattr(part, part.type).url, f"{param}.{part.type}.url")
    return {"type": kind, "data": data}
