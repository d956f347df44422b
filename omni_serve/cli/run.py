"""`omni-serve run`: prompts or a document in, a folder of text and wav files out."""

import argparse
import asyncio
import logging
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from omni_serve.audio import encode
from omni_serve.batch import join
from omni_serve.batch.documents.book import Book, read_book
from omni_serve.batch.folder import MANIFEST, Folder
from omni_serve.batch.metadata import METADATA
from omni_serve.batch.plan import Task, plan
from omni_serve.batch.prompts import Prompt, book_prompts, read_prompts
from omni_serve.batch.runner import VOICE_FLAGS, Batch, flag_error
from omni_serve.batch.settings import FORMATS, Settings, stages_for
from omni_serve.cli import media
from omni_serve.cli.pipeline_flags import load_from
from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.text_file import NAME_ENCODING
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Routes
from omni_serve.types.prompt import FASTEST, SLOWEST, checked_speed
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest, parse

log = logging.getLogger("omni_serve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    for flag, summary in {
        "--txt-prompts": "a prompt a line, JSON Lines or a table",
        "--document": "text, Markdown, HTML, EPUB or docx, to read aloud by paragraphs",
    }.items():
        source.add_argument(flag, type=Path, metavar="FILE", help=summary)
    add("--join", type=Path, metavar="FILE", help="also write one m4b, mp3, opus, flac or wav")
    add("--encoding", metavar="NAME", help="of a text file that is not Unicode, such as cp1251")
    add(
        "--output-wav",
        "--output-dir",
        type=Path,
        default=Path("output_audio"),
        metavar="DIR",
        help="the folder for the results (default: %(default)s)",
    )
    add("--verbatim", action="store_true", help="read the prompts aloud instead of answering them")
    add("--voice", help="the voice of every prompt that names none: a name, or a recording")
    add("--ref-text", metavar="TEXT", help="what the recording in --voice says")
    add("--instructions", metavar="TEXT", help="the voice or its style, in words")
    add("--language", metavar="NAME", help="such as German, for models that are told it")
    add("--seed", type=int, metavar="N", help="the seed of every prompt that has none")
    add("--modalities", metavar="text,audio", help="what to make (default: all the pipeline can)")
    add(
        "--num-prompts",
        type=int,
        metavar="N",
        help="run the file's first N prompts; without a file, ask a sample question N times",
    )
    add("--format", choices=FORMATS, help="of the audio files (default: wav)")
    add("--sample-rate", type=int, metavar="HZ", help=f"8000 to 48000 (default: {SAMPLE_RATE})")
    add("--speed", type=float, metavar="X", help=f"{SLOWEST} to {FASTEST}, at the same pitch")
    add("--captions", choices=("srt", "vtt"), help="write captions beside the audio")
    add(
        "--no-spoken-form",
        dest="spoken_form",
        action="store_false",
        help="give the talker numbers, Markdown and the like as they are written",
    )
    again = parser.add_mutually_exclusive_group()
    for mode, summary in {
        "resume": "keep the folder's results that are done and unchanged, and make the rest",
        "overwrite": "replace the folder's results",
    }.items():
        again.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=summary)
    media.add_arguments(parser)


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    settings = _settings(args, pipeline)
    earlier = partial(_as_released, args)
    book = args.document and read_book(args.document, args.encoding, args.spoken_form)
    tasks = plan(_prompts(args, settings, pipeline, book), settings, pipeline, earlier)
    _protect_prompt_file(args, tasks)
    if args.join:
        join.check(args, settings, tasks)
    if settings.captions:
        _check_timings(pipeline, _needed(pipeline, settings, tasks))
    with ExitStack() as stack:
        folder = stack.enter_context(closing(Folder(args.output_wav, tasks, settings, args.mode)))
        asked = tasks[: args.num_prompts]
        if args.join:
            joined = join.Join(args.join, book, asked, folder, settings, pipeline)
            stack.callback(joined.close)
        todo = [task for task in asked if not folder.has(task)]
        batch, started = Batch(todo, settings, folder), time.monotonic()
        if not todo:
            folder.begin()
        try:
            if todo:
                omni = AsyncOmni(pipeline, trace=args.trace)
                asyncio.run(batch.run(omni, _needed(pipeline, settings, todo)))
        finally:
            left = sum(not folder.has(task) for task in todo)
            if left and (left < len(todo) or batch.stopped_by):
                print(f"Stopped with {left} prompts to go; --resume finishes them", file=sys.stderr)
        if args.join and (left or batch.failed):
            print(f"{args.join} was not written, since it would have gaps", file=sys.stderr)
        elif args.join:
            joined.finish()

    done = len(todo) - left - batch.failed
    counts = {"kept": len(asked) - len(todo), "failed": batch.failed}
    summary = ", ".join([f"{done} done", *(f"{n} {what}" for what, n in counts.items() if n)])
    if batch.seconds:
        summary += f": {batch.seconds:.1f} s of audio in {time.monotonic() - started:.1f} s"
    if left < len(asked):
        print(f"{summary}. See {folder.path / MANIFEST}")
    if batch.stopped_by and left:
        return 128 + batch.stopped_by
    return 1 if batch.failed else 0


def _settings(args: argparse.Namespace, pipeline: Pipeline) -> Settings:
    stages = {str(stage.output): stage for stage in pipeline.stages.values() if stage.output}
    stages.pop("transcript", None)
    if not stages:
        raise ConfigError("this pipeline has only a listener, which answers no prompts")
    asked = set(stages if args.modalities is None else args.modalities.replace(",", " ").split())
    if not asked or not asked <= stages.keys():
        offered = ",".join(stages)
        raise ConfigError(f"--modalities {args.modalities!r}: this pipeline gives {offered}")
    for flag in ("verbatim", "document", "join", "captions", "format", "sample-rate", "speed"):
        if getattr(args, flag.replace("-", "_")) and "audio" not in asked:
            raise ConfigError(f"--{flag} needs audio, and this run makes only text")
    parts = media.read_media(args)
    # A pipeline that has no thinker can do nothing but read aloud.
    verbatim = args.verbatim or bool(args.document) or not pipeline.tasks.chat
    if parts and verbatim:
        flag = "--document" if args.document else "--verbatim"
        raise ConfigError(f"{flag} reads text aloud, so it takes no media files")
    seeds = (args.seed, *(stage.sampling.seed for stage in pipeline.stages.values()))
    return Settings(
        modalities=tuple(sorted(asked)),
        voice=args.voice,
        seed=next((s for s in seeds if s is not None), None),
        verbatim=verbatim,
        spoken_form=args.spoken_form,
        captions=args.captions,
        media=parts,
        manner=_manner(args),
        **_sound(args),
    )


def _sound(args: argparse.Namespace) -> dict[str, Any]:
    format = args.format or "wav"
    rate = SAMPLE_RATE if args.sample_rate is None else args.sample_rate
    if rate not in (rates := encode.FORMATS[format].rates):
        raise ConfigError(f"--sample-rate for {format} is one of {', '.join(map(str, rates))}")
    try:
        speed = 1.0 if args.speed is None else checked_speed(args.speed)
    except InvalidRequest as error:
        raise ConfigError(f"--{error}") from None
    return {"format": format, "sample_rate": rate, "speed": speed}


def _manner(args: argparse.Namespace) -> VoiceRequest:
    try:
        return parse({key: getattr(args, key) for key in VOICE_FLAGS if key != "voice"})
    except InvalidRequest as error:
        raise flag_error(error) from None


def _needed(pipeline: Pipeline, settings: Settings, tasks: list[Task]) -> list[str]:
    """The stages that the prompts pass through. The others are neither fetched nor loaded."""
    routes = Routes(pipeline)
    voices = VoiceRegistry(pipeline, routes.branches)
    chosen = map(voices.resolve, {task.voice for task in tasks})
    used = {name for choice in chosen for name in stages_for(choice, settings, routes)}
    return [name for name in pipeline.stages if name in used]


def _check_timings(pipeline: Pipeline, needed: list[str]) -> None:
    for stage in (pipeline.stages[name] for name in pipeline.giving("audio") if name in needed):
        if "words" not in load_engine(stage.engine).declare(stage):
            raise ConfigError(f"--captions: the engine {stage.engine} gives no word timings")


def _as_released(args: argparse.Namespace) -> Pipeline | None:
    try:
        return load_from(args, format_1=True).pipeline
    except ConfigError:
        return None  # it uses something newer, so no result of that time can be its own


def _prompts(
    args: argparse.Namespace, settings: Settings, pipeline: Pipeline, book: Book | None
) -> list[Prompt]:
    if args.num_prompts is not None and args.num_prompts < 1:
        raise ConfigError("--num-prompts must be 1 or more")
    if file := args.document or args.txt_prompts:
        prompts = book_prompts(book) if book else read_prompts(file, args.encoding, NAME_ENCODING)
        if (args.num_prompts or 0) > len(prompts):
            log.warning("--num-prompts: %s holds only %d", file, len(prompts))
        return prompts
    if args.encoding is not None:
        raise ConfigError("--encoding is that of a prompt file: give one with --txt-prompts FILE")
    if not (args.query_type or args.num_prompts or settings.media):
        raise ConfigError("give the prompts with --txt-prompts FILE, or a book with --document")
    body = {"prompt": media.default_question(settings.media, Routes(pipeline).transcribes_prompts)}
    return [Prompt(index, body) for index in range(args.num_prompts or 1)]


def _protect_prompt_file(args: argparse.Namespace, tasks: list[Task]) -> None:
    source = args.document or args.txt_prompts
    file = source and source.resolve()
    beside = file and file.parent == args.output_wav.resolve()
    if beside and file.name in chain([MANIFEST, METADATA], *(task.files for task in tasks)):
        raise ConfigError(f"the results would replace {source}. Choose another folder")
