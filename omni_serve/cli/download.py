"""`omni-serve download`: starts the pipeline and speaks with each voice, to fill every cache.

Only an engine knows what it fetches and prepares, so this also works for a user's own engine.
"""

import argparse
import asyncio
import logging
from functools import partial

from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.vad.smart_turn import SmartTurn

SAMPLE_TEXT = "Hello."

log = logging.getLogger("omni_serve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has only the flags that choose a pipeline."""


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    problems = asyncio.run(_download(AsyncOmni(pipeline, trace=args.trace)))
    if problems:
        raise OmniError("\n  ".join(["the download is not complete:", *problems]))
    print("The pipeline is ready to run with no network.")
    return 0


async def _download(omni: AsyncOmni) -> list[str]:
    """Returns a line for each stage or voice that could not be loaded."""
    async with omni:
        problems = _check_stages(omni)
        if "audio" in omni.outputs:
            problems += await _download_voices(omni)
        if "audio" in omni.prompts or "transcript" in omni.outputs:
            await _download_turn_model(omni.pipeline)
    return problems


def _check_stages(omni: AsyncOmni) -> list[str]:
    problems: list[str] = []
    for stage in omni.health()["stages"]:
        errors = {replica["error"] for replica in stage["replicas"] if "error" in replica}
        if errors:
            problems += errors
        else:
            print(f"ready: stage {stage['name']}", flush=True)
    return problems


async def _download_voices(omni: AsyncOmni) -> list[str]:
    # Several names may stand for one voice, which needs to speak only once.
    name_by_voice = {}
    for name in omni.voices:
        voice = omni.pipeline.voices.get(name, name) or omni.pipeline.default_voice
        name_by_voice[voice] = name

    problems = []
    for voice, name in name_by_voice.items():
        try:
            await _speak(omni, name)
        except OmniError as error:
            problems.append(f"voice {voice or name}: {error}")
        else:
            print(f"ready: voice {voice or name}", flush=True)
    return problems


async def _speak(omni: AsyncOmni, voice: str) -> None:
    """Read a word aloud, or answer it if this voice's branch cannot read text."""
    start = partial(omni.stream, SAMPLE_TEXT, voice=voice, modalities=["audio"], priority="batch")
    try:
        stream = start(verbatim=True)
    except InvalidRequest as error:
        if error.param != "verbatim":
            raise
        stream = start(sampling={"max_tokens": 8})
    try:
        await stream.result()
    except InvalidRequest as error:
        if error.param != "max_tokens":  # That one only says that reasoning took all the tokens.
            raise


async def _download_turn_model(pipeline: Pipeline) -> None:
    if not pipeline.turn_model:
        return
    try:
        await asyncio.to_thread(SmartTurn, pipeline.turn_model)
    except ConfigError as error:  # The pipeline is whole without it.
        log.warning("semantic_vad will end turns by silence alone. turn_model: %s", error)
    else:
        print(f"ready: turn_model {pipeline.turn_model}", flush=True)
