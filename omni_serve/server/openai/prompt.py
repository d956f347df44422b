"""Turns OpenAI's chat request into the prompt that a pipeline takes."""

from typing import Any

from omni_serve.errors import InvalidRequest
from omni_serve.server.media import Media
from omni_serve.server.openai.chat_body import (
    AudioPart,
    ChatRequest,
    Message,
    Part,
    Processing,
    RefusalPart,
    TextPart,
)
from omni_serve.server.pace import Pace
from omni_serve.server.service import Service
from omni_serve.server.tools import called, offered
from omni_serve.types.prompt import not_taken
from omni_serve.types.query import flattened

_MEDIA = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}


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
        turn = await _message(message, f"messages[{index}]", service, media, pace)
        if isinstance(parts := turn["content"], list):
            options = body.mm_processor_kwargs
            turn["content"] = [made for part in parts for made in _processed(part, options)]
        prompt["messages"].append(turn)
        await pace.rest()
    return prompt


def _processed(part: dict[str, Any], options: Processing) -> list[dict[str, Any]]:
    """The part with its share of `mm_processor_kwargs`, and after a video perhaps its sound."""
    if part["type"] not in ("image", "video"):
        return [part]
    keys = {"max_pixels", "fps"} if part["type"] == "video" else {"max_pixels"}
    parts = [part | options.model_dump(include=keys, exclude_none=True)]
    if part["type"] == "video" and options.use_audio_in_video:
        parts.append({"type": "audio", "data": part["data"]})
    return parts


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


async def _part(part: Part, param: str, service: Service, media: Media) -> dict[str, Any]:
    if isinstance(part, TextPart | RefusalPart):
        return {"type": "text", "text": getattr(part, part.type)}
    kind = _MEDIA[part.type]
    if kind not in service.omni.prompts:
        raise InvalidRequest(f"{param}: {not_taken(kind)}", param)
    if isinstance(part, AudioPart):
        data = await media.from_base64(part.input_audio.data, f"{param}.input_audio.data")
    else:
        data = await media.from_url(getattr(part, part.type).url, f"{param}.{part.type}.url")
    return {"type": kind, "data": data}
