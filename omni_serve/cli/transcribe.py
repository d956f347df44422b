"""`omni-serve transcribe`: audio or video files in, their words or subtitles out."""

import argparse
import json
import logging
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from omni_serve.cli import output
from omni_serve.cli.pipeline_flags import load_from, without_client_limits
from omni_serve.client.blocking import Omni
from omni_serve.client.recordings import Recording
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest, StageError
from omni_serve.files import explain_write_errors
from omni_serve.text.captions import CaptionFormat, segment_captions
from omni_serve.types.results import Transcript

log = logging.getLogger("omni_serve")

_SUFFIX_OF_FORMAT = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
_PROGRESS_FORMAT = "{desc}: {percentage:3.0f}% of {total:.0f} s, {remaining} to go"
_SECONDS_BETWEEN_LOG_LINES = 10.0
_COPY_BYTES = 1 << 20
_MAX_PIPED_BYTES = 8 << 30


@dataclass(frozen=True)
class _Transcription:
    """One file to transcribe, and where its result goes. Either may be a standard stream."""

    source: str
    target: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="Audio or video files. - is standard input."
    )
    parser.add_argument(
        "-o",
        "--output",
        default=output.STANDARD_STREAM,
        metavar="FILE|DIR",
        help="Write this file in place of standard output. It replaces a text file of that name "
        "once it is whole. In a folder, each recording gets a new file that is named after it.",
    )
    parser.add_argument(
        "--format",
        choices=_SUFFIX_OF_FORMAT,
        help="The format (default: by the suffix of -o, or else text). json has one line for each "
        "file, with the times of its phrases and words.",
    )
    parser.add_argument(
        "--language", metavar="CODE", help="The language that is spoken (default: detected)."
    )
    parser.add_argument("--translate", action="store_true", help="Put the speech into English.")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="Names and terms that occur, spelt as you want them."
    )


def choose_pipeline(args: argparse.Namespace) -> None:
    """Default to the pipeline that has ASR, and let --model name that stage's model."""
    if args.config is None and args.stage_configs_path is None:
        args.config = "voice"
    if args.model is not None:
        model = args.model
        args.model = None
        stage = load_from(args).pipeline.tasks.transcribe
        if stage:
            args.set.append(f"stages.{stage}.model={json.dumps(model)}")


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    """The status is 1 if any recording is damaged or has failed, and 2 if none can be read."""
    stage = pipeline.tasks.transcribe
    if stage is None:
        raise ConfigError("this pipeline has no listener to transcribe; --config voice has one")
    format = _format(args)
    jobs = _plan(args.files, args.output, format)

    num_refused = 0
    status = 0
    with ExitStack() as running:
        running.enter_context(output.unwinding_on_sigterm())
        running.enter_context(logging_redirect_tqdm())
        pipeline = without_client_limits(pipeline)
        omni = running.enter_context(Omni(pipeline, trace=args.trace, stages=[stage]))
        for job in jobs:
            try:
                transcript = _transcribe(omni, job.source, args, format)
            except (InvalidRequest, StageError) as error:
                if isinstance(error, InvalidRequest) and error.param != "file":
                    raise  # A flag is wrong, for every file alike.
                print(f"omni-serve: error: {job.source}: {error}", file=sys.stderr)
                num_refused += isinstance(error, InvalidRequest)
                status = 1
                continue
            with output.open_output(job.target) as file:
                file.write(_formatted(transcript, format, job.source).encode())
                file.flush()
            if transcript.damage:
                status = 1
    if num_refused == len(jobs):
        return 2
    return status


def _format(args: argparse.Namespace) -> str:
    suffix = Path(args.output).suffix.lower()
    named = next((name for name, own in _SUFFIX_OF_FORMAT.items() if own == suffix), None)
    if _is_folder(args.output) or not output.is_file(args.output):
        return args.format or "text"
    if not (named or args.format):
        suffixes = ", ".join(_SUFFIX_OF_FORMAT.values())
        raise ConfigError(
            f"-o {args.output}: end a file's name in one of {suffixes} or give --format, and end "
            "a new folder's name in /"
        )
    return str(args.format or named)


def _is_folder(name: str) -> bool:
    return name.endswith(os.sep) or os.path.isdir(name)


def _plan(sources: list[str], target: str, format: str) -> list[_Transcription]:
    """Refuse all that can be refused before the model loads."""
    for source in sources:
        _check_source(source)
    if _is_folder(target):
        return _plan_folder(sources, Path(target), format)
    if len(sources) > 1 and (output.is_file(target) or format in ("srt", "vtt")):
        raise ConfigError("several recordings need a file each: name a folder, as in -o subtitles/")
    output.check_output(target)
    if output.is_file(target) and os.path.exists(target):
        _check_replaceable(target, sources)
    return [_Transcription(source, target) for source in sources]


def _check_source(source: str) -> None:
    if source == output.STANDARD_STREAM:
        if sys.stdin is None or sys.stdin.isatty():
            raise ConfigError("standard input is no recording: pipe one in, or name a file")
    elif not os.path.exists(source):
        raise ConfigError(f"there is no file {source}")
    elif os.path.isdir(source):
        raise ConfigError(f"{source} is a folder: name its files, as in {Path(source, '*.mp3')}")


def _check_replaceable(target: str, sources: list[str]) -> None:
    """A slip such as `-o *.mp4` must cost no recording."""
    with explain_write_errors(Path(target)), open(target, "rb") as file:
        is_binary = b"\0" in file.read(1 << 16)
    if is_binary or os.path.realpath(target) in map(os.path.realpath, sources):
        raise ConfigError(f"-o {target} would replace a file that is no transcript")


def _plan_folder(sources: list[str], folder: Path, format: str) -> list[_Transcription]:
    """The user has not named these files, so none that exists is replaced."""
    source_of_target: dict[Path, str] = {}
    for source in sources:
        stem = "stdin" if source == output.STANDARD_STREAM else Path(source).stem
        target = folder / f"{stem}{_SUFFIX_OF_FORMAT[format]}"
        if target in source_of_target:
            raise ConfigError(f"{source_of_target[target]} and {source} would both go to {target}")
        if os.path.lexists(target):
            raise ConfigError(f"{target} exists. Remove it, or replace it with -o {target}")
        source_of_target[target] = source
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return [_Transcription(source, str(target)) for target, source in source_of_target.items()]


def _transcribe(omni: Omni, source: str, args: argparse.Namespace, format: str) -> Transcript:
    pieces = []
    with ExitStack() as cleanup:
        stream = omni.transcription(
            _recording(source, cleanup),
            language=args.language,
            prompt=args.prompt,
            translate=args.translate,
            words=format != "text" and omni.times_words and not args.translate,
        )
        cleanup.enter_context(stream)
        progress = None
        for delta in stream:
            for warning in delta.warnings:
                log.warning("%s: %s", source, warning)
            piece = delta.transcript
            if piece is None:
                continue
            pieces.append(piece)
            if progress is None and 0 < piece.transcribed_seconds < piece.seconds:
                progress = cleanup.enter_context(_progress_bar(source, piece.seconds))
            if progress is not None and piece.transcribed_seconds:
                progress.update(piece.transcribed_seconds - progress.n)
    transcript = Transcript.join(pieces)
    if not transcript.text:
        log.warning("%s: no speech was heard", source)
    return transcript


def _recording(source: str, cleanup: ExitStack) -> Recording:
    """A pipe is copied to disk, since a recording is read twice, and some from their end."""
    if source != output.STANDARD_STREAM and os.path.isfile(source):
        return Path(source)
    try:
        pipe = sys.stdin.buffer
        if source != output.STANDARD_STREAM:
            pipe = cleanup.enter_context(open(source, "rb"))  # noqa: SIM115 (the stack closes it)
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        while piece := pipe.read(_COPY_BYTES):
            copy.write(piece)
            if copy.tell() > _MAX_PIPED_BYTES:  # An endless stream would fill the disk.
                limit = f"{_MAX_PIPED_BYTES >> 30} GiB"
                raise InvalidRequest(f"a pipe may bring {limit}; name a file instead", "file")
    except OSError as error:
        raise InvalidRequest(f"cannot copy it to disk: {error.strerror}", "file") from error
    return copy


def _progress_bar(source: str, seconds: float) -> tqdm:
    """A terminal has one line that changes, and a log gets a line now and then."""
    if sys.stderr.isatty():
        return tqdm(desc=source, total=seconds, bar_format=_PROGRESS_FORMAT, leave=False)
    return tqdm(
        desc=source,
        total=seconds,
        bar_format=f"{_PROGRESS_FORMAT}\n",
        mininterval=_SECONDS_BETWEEN_LOG_LINES,
        leave=False,
    )


def _formatted(transcript: Transcript, format: str, source: str) -> str:
    if format == "text":
        return f"{transcript.text}\n"
    if format != "json":
        return segment_captions(transcript.segments, cast(CaptionFormat, format))
    fields = {
        "file": os.fsencode(source).decode(errors="replace"),
        "text": transcript.text,
        "language": transcript.language,
        "duration": round(transcript.seconds, 3),
        "segments": [asdict(segment) for segment in transcript.segments],
        "damage": [asdict(place) for place in transcript.damage],
        "warnings": transcript.warnings,
    }
    return json.dumps(fields, ensure_ascii=False) + "\n"
