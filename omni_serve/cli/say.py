"""`omni-serve say`: reads a text aloud, to the sound device, a file or standard output."""

import argparse
import fcntl
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

import numpy as np

from omni_serve.audio.encode import FORMATS, Encoder
from omni_serve.batch.settings import RunSettings, stages_for
from omni_serve.cli import families, output
from omni_serve.cli.pipeline_flags import without_client_limits
from omni_serve.client.api import AsyncOmni
from omni_serve.client.blocking import Omni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.text_file import decode_stream
from omni_serve.pipeline.routes import Routes
from omni_serve.types.prompt import FASTEST, SLOWEST, checked_speed
from omni_serve.voices.request import parse_voice

log = logging.getLogger("omni_serve")

_FORMAT_OF_SUFFIX = {f".{name}": name for name in FORMATS} | {".ogg": "opus"}
_READ_BYTES = 1 << 12
_WITHOUT_A_DEVICE = "Write a file with -o speech.wav, or send a wav to a player with -o -"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text",
        nargs="*",
        metavar="TEXT",
        help="What to say. Without it, standard input is spoken while it arrives.",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"Write this file in place of playing: {', '.join(_FORMAT_OF_SUFFIX)}. It replaces a "
        "file of that name once it is whole. With -, a wav goes to standard output.",
    )
    parser.add_argument(
        "--voice",
        help="A name from `omni-serve voices`, or a voice's file. Without --config, the name also "
        "chooses the shipped pipeline that has it.",
    )
    parser.add_argument(
        "--speed",
        type=float,
        default=1.0,
        metavar="X",
        help=f"The speed, from {SLOWEST} to {FASTEST}, at the same pitch.",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="The seed, for the same audio again.")
    parser.add_argument(
        "--phonemes",
        action="store_true",
        help="Print the phonemes that the voice would say, a sentence a line, and make no audio.",
    )


def choose_pipeline(args: argparse.Namespace) -> None:
    """Where no flag names a pipeline, the voice does."""
    if args.voice and args.config is None and args.stage_configs_path is None:
        args.config = families.shipped_pipeline_with(args.voice, args.voices_dir)


def main(args: argparse.Namespace, pipeline: Pipeline) -> int:
    if not pipeline.tasks.speak:
        raise ConfigError("this pipeline cannot read text aloud")
    try:
        checked_speed(args.speed)
    except InvalidRequest as error:
        raise ConfigError(f"--{error}") from None
    pipeline = without_client_limits(pipeline)
    with output.unwinding_on_sigterm():
        if args.phonemes:
            _print_phonemes(args, pipeline)
        elif args.output is None:
            _play(args, pipeline)
        else:
            _write(args, pipeline)
    return 0


def _print_phonemes(args: argparse.Namespace, pipeline: Pipeline) -> None:
    from omni_serve.client.phonemes import phonemize

    if args.output not in (None, output.STANDARD_STREAM):
        raise ConfigError("--phonemes prints them and makes no audio, so it takes no -o FILE")
    registry = AsyncOmni(pipeline).voice_registry
    for line in phonemize(registry, _text(args), args.voice, log.warning):
        print(line, flush=True)


def _play(args: argparse.Namespace, pipeline: Pipeline) -> None:
    from omni_serve.audio.player import NoSoundDevice, SoundDevice

    try:
        with closing(SoundDevice()) as player:
            _speak(args, pipeline, player.play)
            player.finish()
    except NoSoundDevice as error:
        raise NoSoundDevice(f"{error}. {_WITHOUT_A_DEVICE}") from None


def _write(args: argparse.Namespace, pipeline: Pipeline) -> None:
    output.check_output(args.output)
    format = _format_of(args.output)
    voice_file = os.path.expanduser(args.voice or "")
    if os.path.realpath(voice_file) == os.path.realpath(args.output):
        raise ConfigError(f"-o {args.output} would replace the recording in --voice")

    with output.open_output(args.output) as file:
        if file.isatty():
            raise ConfigError("a terminal cannot show audio: pipe it, or leave out -o to play it")
        encoder = Encoder(format, file=file if _can_rewrite_header(file) else None)

        def write(samples: np.ndarray, last: bool = False) -> None:
            file.write(encoder.feed(samples, last))
            file.flush()

        with closing(encoder):
            _speak(args, pipeline, write)
            write(np.zeros(0, np.float32), last=True)
        if file.seekable():  # A shell may write more to the same file.
            file.seek(0, os.SEEK_END)


def _format_of(name: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix in _FORMAT_OF_SUFFIX:
        return _FORMAT_OF_SUFFIX[suffix]
    if not output.is_file(name):
        return "wav"
    raise ConfigError(f"-o {name}: the name must end in one of {', '.join(_FORMAT_OF_SUFFIX)}")


def _can_rewrite_header(file: BinaryIO) -> bool:
    """Whether the audio's true length can be written at the file's start, once it is known."""
    if not file.seekable() or file.tell():
        return False
    return not fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND


def _speak(
    args: argparse.Namespace, pipeline: Pipeline, on_audio: Callable[[np.ndarray], None]
) -> None:
    voice = AsyncOmni(pipeline).voice_registry.resolve(parse_voice(args.voice))
    needed = stages_for(voice, RunSettings(("audio",), verbatim=True), Routes(pipeline))
    stages = [name for name in pipeline.stages if name in needed]
    text = _text(args)
    with ExitStack() as running:
        # As the default, the voice loads at the start, and no other voice is downloaded.
        omni = running.enter_context(
            Omni(_with_default_voice(pipeline, args.voice), trace=args.trace, stages=stages)
        )
        stream = omni.stream(
            text,
            voice=args.voice,
            speed=args.speed,
            seed=args.seed,
            verbatim=True,
            modalities=["audio"],
            priority="live" if args.output is None else "batch",
        )
        for delta in running.enter_context(stream):
            for warning in delta.warnings:
                log.warning("%s", warning)
            if delta.audio is not None:
                on_audio(delta.audio)


def _with_default_voice(pipeline: Pipeline, voice: str | None) -> Pipeline:
    if not voice or not families.has_voice(pipeline, voice):
        return pipeline
    target = pipeline.voices.get(voice, voice)
    if target is None:
        return pipeline
    # The names that stood for the old default must go on meaning it, in a tag.
    voices = {name: meant or pipeline.default_voice for name, meant in pipeline.voices.items()}
    return pipeline.model_copy(update={"voice": target, "voices": voices})


def _text(args: argparse.Namespace) -> str | Iterator[str]:
    if args.text in ([], [output.STANDARD_STREAM]):
        return _standard_input()
    text = " ".join(args.text)
    if not text.strip():
        raise InvalidRequest("there is nothing to say: the text is blank")
    return text


def _standard_input() -> Iterator[str]:
    if sys.stdin is None:
        raise InvalidRequest("there is nothing to say: give TEXT, or standard input")
    # `sys.stdin` has a lock, which a thread that waits for input would hold while Python exits.
    descriptor = sys.stdin.fileno()
    pieces = decode_stream(iter(lambda: os.read(descriptor, _READ_BYTES), b""), "standard input")
    if not os.isatty(descriptor):
        return pieces
    print("Type a line and press Enter to have it said. Ctrl-D ends.", file=sys.stderr, flush=True)
    # A blank line ends a paragraph, so that no typed line waits for the next.
    return (piece.replace("\n", "\n\n") for piece in pieces)
