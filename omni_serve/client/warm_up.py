"""Runs each branch before the first listener comes, so that admission knows what one costs."""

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
from omni_serve.errors import OmniError
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.front.costs import CORES
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest

log = logging.getLogger("omni_serve")

TEXT = "The morning train leaves the old station at a quarter past nine."
QUESTION = "Tell me about the sea in two sentences."
REPLY_TOKENS = 16
FIRST_AUDIO_SECONDS = 20.0
"""How long the first request may take, since it pays for all that is loaded on first use."""
MEASURING_SECONDS = 4.0
ENOUGH_AUDIO_SECONDS = 6.0


def voice_for(branch: Branch, voices: VoiceRegistry) -> VoiceRequest:
    """A branch that has no voice of its own gets one that is made up."""
    able, name = voices.abilities(branch), f"{branch.name}:"
    if not able.needs_voice:
        return VoiceRequest(name=None if voices.locate(None)[0] == branch else name)
    if "recording" not in able.voice_kinds:
        return VoiceRequest(
            name=name, task_type="VoiceDesign", instructions="A calm, clear adult voice."
        )
    # A hum with a voice's pitch and a syllable's rhythm. It has no words to transcribe.
    time, file = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE, io.BytesIO()
    hum = (140 * time % 1 - 0.5) * np.sin(4 * np.pi * time) ** 2
    soundfile.write(file, hum / 2, SAMPLE_RATE, format="WAV")
    return VoiceRequest(name=name, ref_audio=file.getvalue(), x_vector_only_mode=True)


async def warm_up(
    stream: Callable[..., Stream],
    pipeline: Pipeline,
    branch: Branch,
    answers: bool,
    admission: Admission,
) -> None:
    """`answers`: whether to take the thinker along. One on another server is never asked."""
    chat = pipeline.tasks.chat
    thinker = load_engine(pipeline.stages[chat].engine).settings if chat else frozenset()
    starts = []
    if answers and chat in branch.stages and chat != branch.speak and "devices" in thinker:
        starts.append(partial(stream, QUESTION, sampling={"max_tokens": REPLY_TOKENS}))
    if branch.speak:
        starts.append(partial(stream, TEXT, verbatim=True))
    if not starts:
        return
    stages = [pipeline.stages[name] for name in branch.stages]
    most = min(pipeline.limits.max_requests, max(s.max_batch_size * s.replicas for s in stages))

    async def measure(crowd: int, audio_seconds: float) -> None:
        admission.costs.forget(branch.stages)
        async with asyncio.TaskGroup() as group:
            for _ in range(crowd):
                group.create_task(_listen(starts[0], audio_seconds))

    admission.costs.forget(branch.stages)
    try:
        async with asyncio.timeout(FIRST_AUDIO_SECONDS):
            # A thinker that reasons first says nothing in so few tokens.
            while not await _listen(starts[0], 0) and len(starts) > 1:
                del starts[0]
        with contextlib.suppress(TimeoutError):  # what was done by then is measured
            async with asyncio.timeout(MEASURING_SECONDS):
                crowd, last = 1, 0
                while crowd > last:
                    await measure(crowd, ENOUGH_AUDIO_SECONDS)
                    # Where a stage is the limit and the cores are not, a batch may cost far less.
                    load = admission.costs.load(dict.fromkeys(branch.stages, 1))
                    if load.get(CORES, 0) > max(load.values()) / 2:
                        break
                    crowd, last = min(most, max(2, admission.capacity(branch.name))), crowd
    except* (OmniError, TimeoutError) as errors:
        cause = str(errors.exceptions[0]) or f"no audio in {FIRST_AUDIO_SECONDS:g} s"
        log.warning("%s was not warmed up, so its cost is a guess: %s", branch.name, cause)


async def _listen(start: Callable[..., Stream], seconds: float) -> bool:
    """Returns whether more than `seconds` of audio came."""
    id = f"warm-up-{secrets.token_hex(6)}"
    async with start(modalities=["audio"], seed=0, request_id=id) as stream:
        async for delta in stream:
            seconds -= 0 if delta.audio is None else len(delta.audio) / SAMPLE_RATE
            if seconds < 0:
                return True
    return False
