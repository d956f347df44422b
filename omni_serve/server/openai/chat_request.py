"""Converts a chat request into the prompt and the sampling arguments of `AsyncOmni.stream`."""

from typing import Any

from omni_serve.errors import InvalidRequest
from omni_serve.server.media import MediaLoader
from omni_serve.server.openai.chat_body import (
    ChatMessage,
    ChatRequest,
    ContentPart,
    InputAudioContent,
    MultimodalOptions,
    RefusalContent,
    StageSampling,
    TextContent,
)
from omni_serve.server.service import Service
from omni_serve.server.throttle import LoopThrottle
from omni_serve.server.tools import prompt_tool_call, tool_prompt_fields
from omni_serve.server.warnings import Warnings
from omni_serve.types.prompt import not_taken
from omni_serve.types.query import flattened

_MODALITY_OF_PART = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}


async def build_prompt(body: ChatRequest, service: Service) -> dict[str, Any]:
    """Return the request's prompt, with its media loaded."""
    prompt = _tool_fields(body) | _response_format_fields(body, service)
    if body.chat_template_kwargs:
        prompt["chat_template_kwargs"] = body.chat_template_kwargs
    if not body.skip_special_tokens:
        prompt["skip_special_tokens"] = False

    converter = _MessageConverter(service, body.mm_processor_kwargs)
    prompt["messages"] = [
        await converter.convert(message, f"messages[{index}]")
        for index, message in enumerate(body.messages)
    ]
    return prompt


def _tool_fields(body: ChatRequest) -> dict[str, Any]:
    functions = [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequest("two tools have the same name", "tools")
    if isinstance(body.tool_choice, str):
        return tool_prompt_fields(functions, body.tool_choice)
    return tool_prompt_fields(functions, body.tool_choice.function)


def _response_format_fields(body: ChatRequest, service: Service) -> dict[str, Any]:
    if body.response_format.type == "text":
        return {}
    if body.response_format.type == "json_object":
        return {"json_schema": {"type": "object"}}

    schema = body.response_format.json_schema
    if schema is None:
        param = "response_format.json_schema"
        raise InvalidRequest(f"{param} is required with that type", param)
    fields: dict[str, Any] = {"json_schema": schema.definition}
    if schema.strict and "strict_schema" in service.omni.prompts:
        fields["strict_schema"] = True
    return fields


class _MessageConverter:
    """Converts one request's messages. Each `param` is the path that an error names."""

    def __init__(self, service: Service, options: MultimodalOptions) -> None:
        self._service = service
        self._options = options
        self._limits = service.omni.pipeline.limits
        self._media = MediaLoader(service.options, self._limits)
        self._pace = LoopThrottle()

    async def convert(self, message: ChatMessage, param: str) -> dict[str, Any]:
        converted = message.model_dump(
            include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        if message.role == "developer":
            converted["role"] = "system"
        converted["content"] = await self._content(message, param)

        tool_calls = []
        for call in message.tool_calls:
            function = call.function
            tool_calls.append(
                prompt_tool_call(call.id, function.name, function.arguments, self._limits)
            )
            await self._pace.rest()
        if tool_calls:
            converted["tool_calls"] = tool_calls
        await self._pace.rest()
        return converted

    async def _content(self, message: ChatMessage, param: str) -> str | list[dict[str, Any]]:
        if isinstance(message.content, list):
            parts = []
            for index, part in enumerate(message.content):
                loaded = await self._part(part, f"{param}.content[{index}]")
                parts += apply_multimodal_options(loaded, self._options)
            return flattened(parts)
        if message.audio and not message.content:
            transcript = self._service.transcripts.get(message.audio.id)
            if transcript is None:
                raise InvalidRequest(
                    f"{param}.audio.id is unknown or has expired; send its transcript as content",
                    f"{param}.audio.id",
                )
            return transcript
        if message.content is None and message.role != "assistant":
            raise InvalidRequest(f"{param}.content is required", f"{param}.content")
        return message.content or ""

    async def _part(self, part: ContentPart, param: str) -> dict[str, Any]:
        if isinstance(part, TextContent):
            return {"type": "text", "text": part.text}
        if isinstance(part, RefusalContent):
            return {"type": "text", "text": part.refusal}

        modality = _MODALITY_OF_PART[part.type]
        if modality not in self._service.omni.prompts:
            raise InvalidRequest(f"{param}: {not_taken(modality)}", param)
        if isinstance(part, InputAudioContent):
            data = await self._media.from_base64(part.input_audio.data, f"{param}.input_audio.data")
        else:
            # Each of the other parts keeps its URL under the key that its type names.
            url = getattr(part, part.type).url
            data = await self._media.from_url(url, f"{param}.{part.type}.url")
        return {"type": modality, "data": data}


def apply_multimodal_options(
    part: dict[str, Any], options: MultimodalOptions
) -> list[dict[str, Any]]:
    """Return a part with the options that apply to it, followed by a video's sound if asked for."""
    if part["type"] == "image":
        return [part | options.model_dump(include={"max_pixels"}, exclude_none=True)]
    if part["type"] != "video":
        return [part]
    video = part | options.model_dump(include={"max_pixels", "fps"}, exclude_none=True)
    if options.use_audio_in_video:
        return [video, {"type": "audio", "data": part["data"]}]
    return [video]


def sampling_arguments(
    body: ChatRequest, talker_samples: bool, warnings: Warnings
) -> dict[str, Any]:
    """Return `sampling`, `seed` and perhaps `talker_sampling`, and warn of what has no effect.

    The first item of `sampling_params_list` is the thinker's, and overrides the request's own
    fields. The second is the talker's.
    """
    stages = body.sampling_params_list or [StageSampling()]
    thinker = stages[0]
    sampling = body.sampling_overrides()
    if body.max_completion_tokens:
        sampling["max_tokens"] = body.max_completion_tokens
    sampling |= thinker.sampling_overrides()
    seed = body.seed if thinker.seed is None else thinker.seed
    arguments: dict[str, Any] = {"sampling": sampling, "seed": seed}

    num_sampling_stages = 1
    if talker_samples and len(stages) > 1:
        num_sampling_stages = 2
        arguments["talker_sampling"] = stages[1].sampling_overrides()

    for index, stage in enumerate(stages):
        param = f"sampling_params_list[{index}]"
        if index < num_sampling_stages:
            warnings.add(stage.ignored_field_warnings(f"{param}."))
            if stage.seed not in (None, seed):
                warnings.add([f"{param}.seed has no effect: a request has one seed for all stages"])
        elif stage.model_fields_set:
            warnings.add([f"{param} has no effect: no such stage samples for this request"])
    return arguments
