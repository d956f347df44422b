"""`--query-type` and the media flags, which name files that go with every prompt of a run."""

import argparse
import mimetypes
import shlex
from pathlib import Path
from typing import Any

from omni_serve.errors import ConfigError

_MEDIA_KINDS = ("audio", "image", "video")
_QUERY_TYPES: dict[str, tuple[str, ...]] = {
    "text": (),
    "use_image": ("image",),
    "use_audio": ("audio",),
    "use_multi_audios": ("audio",),
    "use_video": ("video",),
    "use_mixed_modalities": _MEDIA_KINDS,
}
"""vLLM-Omni's query types, each with the kinds of media that it takes."""
_QUERY_TYPE_ALIASES = {
    "mixed": "use_mixed_modalities",
    "mixed_modalities": "use_mixed_modalities",
    "multi_audios": "use_multi_audios",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("media, for models that take it")
    group.add_argument(
        "-q",
        "--query-type",
        type=lambda name: _QUERY_TYPE_ALIASES.get(name, name),
        choices=_QUERY_TYPES,
        metavar="TYPE",
        help="Require media of these kinds and refuse others, by vLLM-Omni's names: "
        f"{', '.join(_QUERY_TYPES)}. By default, whatever media is given is used.",
    )
    for kind in _MEDIA_KINDS:
        group.add_argument(
            f"--{kind}-path",
            type=Path,
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE",
            help=f"Put these {kind} files before every prompt.",
        )


def refuse_subtitles_of_a_recording(args: argparse.Namespace) -> None:
    """Point to `transcribe` if the flags of `run` look like a try at a recording's subtitles."""
    for path in filter(None, (args.txt_prompts, args.document)):
        media_type, _ = mimetypes.guess_type(path.name)
        if media_type and media_type.startswith(("audio/", "video/")):
            raise ConfigError(f"{path} is a recording, and not text. {_how_to_transcribe(path)}")

    recordings = [*args.audio_path, *args.video_path]
    if args.captions and recordings and not (args.txt_prompts or args.query_type):
        raise ConfigError(
            "run would answer the recording, and --captions would be those of its reply. "
            f"{_how_to_transcribe(recordings[0], args.captions)}. To caption a reply, add "
            "--txt-prompts or --query-type"
        )


def _how_to_transcribe(path: Path, format: str = "srt") -> str:
    command = shlex.join(["omni-serve", "transcribe", str(path), "-o", f"{path.stem}.{format}"])
    return f"For its own words or subtitles, use `{command}`"


def read_media(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Read the files that the flags name, as the parts of a chat message."""
    paths = {kind: getattr(args, f"{kind}_path") for kind in _MEDIA_KINDS}
    if args.query_type is not None:
        _check_query_type(args.query_type, [kind for kind in _MEDIA_KINDS if paths[kind]])
    parts = []
    for kind in _MEDIA_KINDS:
        for path in paths[kind]:
            try:
                parts.append({"type": kind, "data": path.read_bytes()})
            except OSError as error:
                raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    return parts


def _check_query_type(query_type: str, given_kinds: list[str]) -> None:
    allowed_kinds = _QUERY_TYPES[query_type]
    if allowed_kinds and not any(kind in allowed_kinds for kind in given_kinds):
        flags = " or ".join(f"--{kind}-path" for kind in allowed_kinds)
        raise ConfigError(f"--query-type {query_type} needs {flags}")
    for kind in given_kinds:
        if kind not in allowed_kinds:
            raise ConfigError(
                f"--query-type {query_type} takes no --{kind}-path. "
                "Leave --query-type out, or make it use_mixed_modalities"
            )


def default_question(media: list[dict[str, Any]], has_asr: bool = False) -> str:
    """The prompt of a run that has no prompt file. With an ASR stage, the audio is the question."""
    kinds = list(dict.fromkeys(part["type"] for part in media))
    if has_asr and "audio" in kinds:
        return ""
    if not kinds:
        return "Why is the sky blue?"
    return f"Describe the {' and the '.join(kinds)}."
