"""Runs each branch before the first client comes, so that admission knows what a stream costs."""

import asyncio
import contextlib
import io
import logging
import secrets
from collections.abc import Callable
from functools import partial

import numpy as np
import soundfile

from omni_serve.client.stream import Stream
from omni_serve.config.schema import Pipeline
from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.front.costs import CORES
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest

log = logging.getLogger("omni_serve")

SAMPLE_TEXT = "The morning train leaves the old station at a quarter past nine."
SAMPLE_QUESTION = "Tell me about the sea in two sentences."
REPLY_TOKENS = 16
FIRST_AUDIO_SECONDS = 20.0
"""How long the first request may take, since it pays for all that is loaded on first use."""
MEASURING_SECONDS = 4.0
ENOUGH_AUDIO_SECONDS = 6.0

StartStream = Callable[..., Stream]
"""`AsyncOmni.stream`, perhaps with some of its arguments given already."""


async def warm_up_branch(
    branch: Branch, stream: StartStream, registry: VoiceRegistry, admission: Admission
) -> None:
    """Speak on one branch and measure its cost. A failure is logged, and the pipeline goes on."""
    requests = _sample_requests(branch, stream, registry)
    if not requests:
        return
    admission.costs.forget(branch.stages)
    try:
        async with asyncio.timeout(FIRST_AUDIO_SECONDS):
            request = await _first_that_speaks(requests)
        with contextlib.suppress(TimeoutError):  # What was done by then has been measured.
            async with asyncio.timeout(MEASURING_SECONDS):
                await _measure(request, branch, registry.pipeline, admission)
    except* (OmniError, TimeoutError) as errors:
        cause = str(errors.exceptions[0]) or f"no audio in {FIRST_AUDIO_SECONDS:g} s"
        log.warning("%s was not warmed up, so its cost is a guess: %s", branch.name, cause)


def _sample_requests(
    branch: Branch, stream: StartStream, registry: VoiceRegistry
) -> list[StartStream]:
    """The requests that could warm this branch up, with the one that uses most stages first."""
    speak = partial(stream, voice=_sample_voice(branch, registry))
    requests: list[StartStream] = []
    if _should_ask_thinker(branch, registry):
        requests.append(partial(speak, SAMPLE_QUESTION, sampling={"max_tokens": REPLY_TOKENS}))
    if branch.reading_stage:
        requests.append(partial(speak, SAMPLE_TEXT, verbatim=True))
    return requests


def _should_ask_thinker(branch: Branch, registry: VoiceRegistry) -> bool:
    """The thinker is measured once, with the default branch, and only if it runs here."""
    thinker = registry.pipeline.tasks.chat
    if thinker is None or thinker not in branch.stages or thinker == branch.reading_stage:
        return False
    abilities = registry.stage_abilities(thinker)
    engine = load_engine(registry.pipeline.stages[thinker].engine)
    is_local = "devices" in engine.settings and not abilities.remote
    return is_local and "messages" in abilities.prompts and branch == registry.default_branch


def _sample_voice(branch: Branch, registry: VoiceRegistry) -> VoiceRequest:
    """The branch's default voice, or a made-up one if its model has no voice of its own."""
    abilities = registry.abilities(branch)
    name = f"{branch.name}:"
    if not abilities.needs_voice:
        if branch == registry.default_branch:
            return VoiceRequest()
        return VoiceRequest(name=name)
    if "recording" in abilities.voice_kinds:
        return VoiceRequest(name=name, ref_audio=_hum(), x_vector_only_mode=True)
    description = "A calm, clear adult voice."
    return VoiceRequest(name=name, task_type="VoiceDesign", instructions=description)


def _hum() -> bytes:
    """A wav file with a voice's pitch and the rhythm of syllables, but no words to transcribe."""
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    sawtooth = 140 * time % 1 - 0.5
    envelope = np.sin(4 * np.pi * time) ** 2
    file = io.BytesIO()
    soundfile.write(file, sawtooth * envelope / 2, SAMPLE_RATE, format="WAV")
    return file.getvalue()


async def _first_that_speaks(requests: list[StartStream]) -> StartStream:
    """A thinker that reasons first may say nothing in so few tokens. Then the next is tried."""
    for request in requests:
        if await _read_audio(request, 0):
            return request
    return requests[-1]


async def _measure(
    request: StartStream, branch: Branch, pipeline: Pipeline, admission: Admission
) -> None:
    """Run one stream, and then more at once for as long as batching raises the capacity."""
    stages = [pipeline.stages[name] for name in branch.stages]
    widest_stage = max(stage.max_batch_size * stage.replicas for stage in stages)
    max_streams = min(pipeline.limits.max_requests, widest_stage)
    num_streams = 1
    while True:
        admission.costs.forget(branch.stages)
        async with asyncio.TaskGroup() as group:
            for _ in range(num_streams):
                group.create_task(_read_audio(request, ENOUGH_AUDIO_SECONDS))

        # A batch may cost far less a stream, but only where a stage is the limit and not the cores.
        load = admission.costs.load(dict.fromkeys(branch.stages, 1))
        if load.get(CORES, 0) > max(load.values()) / 2:
            return
        next_num_streams = min(max_streams, max(2, admission.capacity(branch.name)))
        if next_num_streams <= num_streams:
            return
        num_streams = next_num_streams


async def _read_audio(request: StartStream, seconds: float) -> bool:
    """Run a request until it has given more than `seconds` of audio. Returns whether it did."""
    request_id = f"warm-up-{secrets.token_hex(6)}"
    num_samples = 0
    try:
        async with request(modalities=["audio"], seed=0, request_id=request_id) as stream:
            async for delta in stream:
                if delta.audio is not None:
                    num_samples += len(delta.audio)
                if num_samples > seconds * SAMPLE_RATE:
                    return True
    except InvalidRequest as error:
        if error.param != "max_tokens":  # That one only says that reasoning took all the tokens.
            raise
    return False
