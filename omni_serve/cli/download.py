"""`omni-serve download`: starts the pipeline and speaks with each voice, to fill every cache.

Only an engine knows what it fetches and prepares, so this works for anyone's.
"""

import argparse
import asyncio
import logging
from typing import Any

from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.vad.smart_turn import SmartTurn

TEXT = "Hello."

log = logging.getLogger("omni_serve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the flags that choose a pipeline."""


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    if missing := asyncio.run(_download(AsyncOmni(pipeline, trace=args.trace))):
        raise OmniError("\n  ".join(["the download is not complete:", *missing]))
    print("The pipeline is ready to run with no network.")
    return 0


async def _download(omni: AsyncOmni) -> list[str]:
    """What could not be had, and why."""
    async with omni:
        missing: list[str] = []
        pipeline = omni.pipeline
        for stage in omni.health()["stages"]:
            if errors := {replica["error"] for replica in stage["replicas"] if "error" in replica}:
                missing += errors
            else:
                print(f"ready: stage {stage['name']}", flush=True)
        names = {
            pipeline.voices.get(name, name) or pipeline.default_voice: name for name in omni.voices
        }
        for voice, name in names.items() if "audio" in omni.outputs else ():
            try:
                await _speak(omni, name)
                print(f"ready: voice {voice or name}", flush=True)
            except OmniError as error:
                missing.append(f"voice {voice or name}: {error}")
        if pipeline.turn_model and ("audio" in omni.prompts or "transcript" in omni.outputs):
            try:
                await asyncio.to_thread(SmartTurn, pipeline.turn_model)
                print(f"ready: turn_model {pipeline.turn_model}", flush=True)
            except ConfigError as error:  # The pipeline is whole without it.
                log.warning("semantic_vad will end turns by silence alone. turn_model: %s", error)
        return missing


async def _speak(omni: AsyncOmni, voice: str) -> None:
    options: dict[str, Any] = {"voice": voice, "modalities": ["audio"], "priority": "batch"}
    try:
        stream = omni.stream(TEXT, verbatim=True, **options)
    except InvalidRequest as error:
        if error.param != "verbatim":
            raise
        stream = omni.stream(TEXT, sampling={"max_tokens": 8}, **options)  # it only answers
    await stream.result()
