"""`omni-serve run`: prompts or a document in, a folder of text and audio files out."""

import argparse
import logging
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from omni_serve.audio import encode
from omni_serve.batch.documents.book import Book, read_book
from omni_serve.batch.documents.language import explaining_chosen_voice, voice_for_document
from omni_serve.batch.job import BatchJob, forecast_job, run_job
from omni_serve.batch.manifest import MANIFEST, ManifestReader, Record
from omni_serve.batch.prompts import BatchPrompt, book_prompts, read_prompts
from omni_serve.batch.runner import VOICE_FLAGS, voice_flag_error
from omni_serve.batch.settings import CAPTION_FORMATS, FORMATS, RunSettings
from omni_serve.cli import media
from omni_serve.cli.pipeline_flags import load_from
from omni_serve.cli.run_report import print_forecast, print_summary
from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.engines.reading import model_tags_of
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.text_file import NAME_ENCODING
from omni_serve.pipeline.routes import Routes
from omni_serve.types.prompt import FASTEST, SLOWEST, checked_speed
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest, parse_voice

log = logging.getLogger("omni_serve")

_FLAGS_THAT_NEED_AUDIO = "verbatim document join captions format sample-rate speed verify"
_AUDIO_SUFFIXES = (*FORMATS, "m4a", "m4b", "ogg", "pcm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser)
    _add_speech_arguments(parser)
    _add_output_arguments(parser)
    _add_take_arguments(parser)
    media.add_arguments(parser)


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--txt-prompts",
        type=Path,
        metavar="FILE",
        help="The prompts: one a line, JSON Lines, or a table in .csv, .tsv or .xlsx. "
        "`-` reads standard input.",
    )
    source.add_argument(
        "--document",
        type=Path,
        metavar="FILE",
        help="A text, Markdown, HTML, EPUB or docx file, to read aloud a paragraph at a time.",
    )
    group.add_argument(
        "--encoding",
        metavar="NAME",
        help="The encoding of a text file that is not Unicode, such as cp1252 or shift_jis.",
    )
    group.add_argument(
        "--num-prompts",
        type=int,
        metavar="N",
        help="Make only the file's first N prompts, and leave the other results alone. "
        "Without a file, ask a sample question N times.",
    )
    group.add_argument(
        "--verbatim",
        action="store_true",
        help="Read the prompts aloud instead of answering them. No thinker is loaded for that.",
    )


def _add_speech_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speech, for every prompt that does not set its own")
    group.add_argument("--voice", help="A voice's name, or the path of a recording to clone.")
    group.add_argument("--ref-text", metavar="TEXT", help="What the recording in --voice says.")
    group.add_argument(
        "--instructions",
        metavar="TEXT",
        help="The voice or its style in words, for a model that takes a description.",
    )
    group.add_argument(
        "--language",
        metavar="NAME",
        help="The language, such as German, for a model that can be told it.",
    )
    group.add_argument(
        "--speed",
        type=float,
        metavar="X",
        help=f"The speed, from {SLOWEST} to {FASTEST}, at the same pitch. Captions follow it.",
    )
    group.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="The seed. Without one, a new prompt draws its own, and a remade one keeps its own.",
    )
    group.add_argument(
        "--no-spoken-form",
        dest="spoken_form",
        action="store_false",
        help="Give the talker numbers, Markdown and the like as they are written.",
    )


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--output-wav",
        "--output-dir",
        type=Path,
        default=Path("output_audio"),
        metavar="DIR",
        help="The folder for the results (default: %(default)s).",
    )
    group.add_argument(
        "--modalities",
        metavar="text,audio",
        help="What to make (default: all that the pipeline can).",
    )
    group.add_argument("--format", choices=FORMATS, help="The audio files' format (default: wav).")
    group.add_argument(
        "--sample-rate",
        type=int,
        metavar="HZ",
        help=f"One of the usual rates from 8000 to 48000 (default: {SAMPLE_RATE}).",
    )
    group.add_argument(
        "--captions",
        choices=CAPTION_FORMATS,
        help="Write captions beside the audio. The talker must know its word timings.",
    )
    group.add_argument(
        "--join",
        type=Path,
        metavar="FILE",
        help="Also write all the audio as one .m4b, .mp3, .opus, .flac or .wav file.",
    )
    group.add_argument(
        "--cover",
        type=Path,
        metavar="FILE",
        help="The joined file's cover, a JPEG, PNG, GIF or WebP picture (default: an EPUB's own).",
    )


def _add_take_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to make and what to keep")
    again = group.add_mutually_exclusive_group()
    again.add_argument(
        "--resume",
        action="store_true",
        help="Keep the folder's results that are done and unchanged, and make the rest.",
    )
    again.add_argument(
        "--overwrite",
        action="store_true",
        help="Make a new take of every prompt, and remove the results of all other prompts.",
    )
    group.add_argument(
        "--prune",
        action="store_true",
        help="Resume, and remove the results of prompts that are no longer in the file.",
    )
    group.add_argument(
        "--redo",
        action="append",
        default=[],
        metavar="TEXT|ID",
        help="Resume, and make a new take of the prompt that has this id, or else of each that "
        "holds this text. Repeat the flag for more.",
    )
    group.add_argument(
        "--verify",
        action="store_true",
        help="Have Whisper hear each take, make a faulty one again with another seed, and list "
        "what still differs from the text.",
    )
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="Print a document's chapters, what is left out, and what a resume would make. No "
        "model is loaded and nothing is written.",
    )


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    media.refuse_subtitles_of_a_recording(args)
    _check_flags(args)
    settings = _settings(args, pipeline)
    asked_voice = settings.voice
    book = None
    if args.document:
        model_tags = model_tags_of(pipeline.stages.values())
        book = read_book(args.document, args.encoding, args.spoken_form, model_tags)
        settings = replace(settings, voice=_voice_for_book(book, args, settings, pipeline))
    job = BatchJob(
        prompts=_prompts(args, settings, pipeline, book),
        settings=settings,
        folder=args.output_wav,
        load_older_pipeline=lambda shipped_folder: load_from(args, shipped_folder).pipeline,
        source=args.document or args.txt_prompts,
        book=book,
        num_prompts=args.num_prompts,
        join=args.join,
        cover=args.cover,
        resume=args.resume or args.prune or bool(args.redo),
        overwrite=args.overwrite,
        prune=args.prune or args.overwrite,
        verify=args.verify,
        redo=args.redo,
    )
    omni = AsyncOmni(pipeline, trace=args.trace, verify=args.verify)
    if args.dry_run:
        print_forecast(forecast_job(job, omni, _print_notice), job)
        return 0
    with explaining_chosen_voice(asked_voice, settings.voice):
        summary = run_job(job, omni, _print_notice)
    print_summary(summary, job)
    if summary.stopped_by and summary.num_left:
        return 128 + summary.stopped_by
    if summary.num_failed or summary.num_unverified:
        return 1
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    folder = args.output_wav
    if folder.suffix.lower().removeprefix(".") in _AUDIO_SUFFIXES and not folder.is_dir():
        raise ConfigError(
            f"--output-wav names a folder for many results, and {folder} looks like a file. For "
            f"one file, use `omni-serve say -o {folder}`, or add --join to this command"
        )
    if args.cover and not args.join:
        raise ConfigError("--cover is the joined file's cover, so it needs --join")
    if args.redo and args.overwrite:
        raise ConfigError("--overwrite makes a new take of every prompt. Leave it or --redo out")


def _print_notice(notice: str) -> None:
    print(notice, file=sys.stderr, flush=True)


def _settings(args: argparse.Namespace, pipeline: Pipeline) -> RunSettings:
    modalities = _modalities(args, pipeline)
    for flag in _FLAGS_THAT_NEED_AUDIO.split():
        if getattr(args, flag.replace("-", "_")) and "audio" not in modalities:
            raise ConfigError(f"--{flag} needs audio, and this run makes only text")

    # A pipeline that has no thinker can do nothing but read aloud.
    verbatim = args.verbatim or bool(args.document) or not pipeline.tasks.chat
    media_parts = media.read_media(args)
    if media_parts and args.document:
        raise ConfigError("--document reads text aloud, so it takes no media files")
    if media_parts and verbatim:
        raise ConfigError("--verbatim reads text aloud, so it takes no media files")

    seeds = (args.seed, *(stage.sampling.seed for stage in pipeline.stages.values()))
    format = args.format or "wav"
    return RunSettings(
        modalities=modalities,
        voice=_voice(args),
        seed=next((seed for seed in seeds if seed is not None), None),
        verbatim=verbatim,
        spoken_form=args.spoken_form,
        captions=tuple(filter(None, [args.captions])),
        media=media_parts,
        format=format,
        sample_rate=_sample_rate(args.sample_rate, format),
        speed=_speed(args.speed),
    )


def _modalities(args: argparse.Namespace, pipeline: Pipeline) -> tuple[str, ...]:
    offered = [output for output in ("text", "audio") if pipeline.stages_with_output(output)]
    if not offered:
        raise ConfigError("this pipeline has only a listener, which answers no prompts")
    if args.modalities is None:
        return tuple(sorted(offered))
    asked = set(args.modalities.replace(",", " ").split())
    if not asked or not asked <= set(offered):
        gives = ",".join(offered)
        raise ConfigError(f"--modalities {args.modalities!r}: this pipeline gives {gives}")
    return tuple(sorted(asked))


def _voice(args: argparse.Namespace) -> VoiceRequest:
    options = {key: getattr(args, key) for key in VOICE_FLAGS if key != "voice"}
    try:
        return parse_voice({"name": args.voice, **options})
    except InvalidRequest as error:
        raise voice_flag_error(error) from None


def _voice_for_book(
    book: Book, args: argparse.Namespace, settings: RunSettings, pipeline: Pipeline
) -> VoiceRequest:
    kept_results: Iterable[Record] = ()
    if not args.overwrite:
        kept_results = ManifestReader(args.output_wav / MANIFEST)
    return voice_for_document(
        book.language,
        settings.voice,
        VoiceRegistry(pipeline, Routes(pipeline).branches),
        pipeline_chose_voice=lambda: load_from(args).chooses_voice,
        kept_results=kept_results,
    )


def _sample_rate(rate: int | None, format: str) -> int:
    if rate is None:
        return SAMPLE_RATE
    rates = encode.FORMATS[format].rates
    if rate not in rates:
        raise ConfigError(f"--sample-rate for {format} is one of {', '.join(map(str, rates))}")
    return rate


def _speed(speed: float | None) -> float:
    if speed is None:
        return 1.0
    try:
        return checked_speed(speed)
    except InvalidRequest as error:
        raise ConfigError(f"--{error}") from None


def _prompts(
    args: argparse.Namespace, settings: RunSettings, pipeline: Pipeline, book: Book | None
) -> list[BatchPrompt]:
    if args.num_prompts is not None and args.num_prompts < 1:
        raise ConfigError("--num-prompts must be 1 or more")
    if book:
        prompts = book_prompts(book)
    elif args.txt_prompts:
        prompts = read_prompts(args.txt_prompts, args.encoding, NAME_ENCODING)
    else:
        return _sample_prompts(args, settings, pipeline)
    if (args.num_prompts or 0) > len(prompts):
        file = args.document or args.txt_prompts
        log.warning("--num-prompts: %s holds only %d", file, len(prompts))
    return prompts


def _sample_prompts(
    args: argparse.Namespace, settings: RunSettings, pipeline: Pipeline
) -> list[BatchPrompt]:
    """What a run without a prompt file asks."""
    if args.encoding is not None:
        raise ConfigError("--encoding is that of a prompt file: give one with --txt-prompts FILE")
    if not (args.query_type or args.num_prompts or settings.media):
        raise ConfigError("give the prompts with --txt-prompts FILE, or a book with --document")
    question = media.default_question(settings.media, Routes(pipeline).transcribes_prompts)
    return [BatchPrompt(index, {"prompt": question}) for index in range(args.num_prompts or 1)]
