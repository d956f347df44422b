"""`omni-serve voices`: lists the voices that `--voice` takes, with their languages."""

import argparse
import asyncio
import json
import sys
from dataclasses import asdict

from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.pipeline.routes import Routes
from omni_serve.types.catalog import CatalogVoice
from omni_serve.types.voice import LANGUAGE_CODES
from omni_serve.voices.catalog import branch_catalog, list_voices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--language",
        metavar="CODE",
        help="List only the voices of this language, such as es, or of one region, such as es-MX.",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="Print a list of objects with id, language, languages, region, num_speakers, "
        "alias_of and supported.",
    )


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    if not pipeline.stages_with_output("audio"):
        raise ConfigError("this pipeline makes no audio, so it has no voices")
    voices = asyncio.run(_all_voices(AsyncOmni(pipeline, trace=args.trace)))
    voices.sort(key=lambda voice: (voice.alias_of is not None, voice.id))
    known_languages = sorted({language for voice in voices for language in voice.languages})
    if args.language is not None:
        tag = LANGUAGE_CODES.get(args.language.lower(), args.language)
        voices = [voice for voice in voices if voice.speaks(tag)]

    if args.json:
        objects = [{"id": voice.id, "language": voice.language} | asdict(voice) for voice in voices]
        print(json.dumps(objects, ensure_ascii=False, indent=2))
    else:
        width = max((len(voice.id) for voice in voices), default=0)
        for voice in voices:
            print(f"{voice.id:{width}}  {_language_of(voice):5}  {_note(voice)}".rstrip())

    if not voices and known_languages:
        codes = ", ".join(known_languages)
        print(f"No voice speaks {args.language!r}. The languages are {codes}", file=sys.stderr)
    elif not voices:
        print("This pipeline has no named voice of a known language", file=sys.stderr)
    return 0


async def _all_voices(omni: AsyncOmni) -> list[CatalogVoice]:
    """Only a branch whose engines cannot list their voices beforehand is started."""
    registry = omni.voice_registry
    routes = Routes(omni.pipeline)
    needed = set()
    for branch in routes.branches:
        if branch_catalog(registry, branch) is None:
            needed |= {hop.stage for hop in routes.route(["audio"], branch.reading_stage, branch)}
    try:
        if needed:
            print(f"Loading {', '.join(sorted(needed))} to learn the voices", file=sys.stderr)
            await omni.start(needed, warm_up=False)
        return list_voices(registry, download=True)
    finally:
        await omni.close()


def _language_of(voice: CatalogVoice) -> str:
    if voice.language and voice.region:
        return f"{voice.language}-{voice.region}"
    return ",".join(voice.languages) or "-"


def _note(voice: CatalogVoice) -> str:
    if voice.alias_of:
        return f"stands for {voice.alias_of}"
    if not voice.supported:
        return "may need phonemes that omni-serve cannot make"
    if voice.num_speakers > 1:
        return f"{voice.num_speakers} speakers: add #0 to #{voice.num_speakers - 1}"
    return ""
