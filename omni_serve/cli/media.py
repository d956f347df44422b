"""`--query-type` and the media flags: files that go with every prompt of a run."""

import argparse
from pathlib import Path
from typing import Any

from omni_serve.errors import ConfigError

_KINDS = ("audio", "image", "video")
# vLLM-Omni's names, each with the kinds of media that it takes.
_QUERY_TYPES: dict[str, tuple[str, ...]] = {
    "text": (),
    "use_image": ("image",),
    "use_audio": ("audio",),
    "use_multi_audios": ("audio",),
    "use_video": ("video",),
    "use_mixed_modalities": _KINDS,
}
_OTHER_NAMES = {
    "mixed": "use_mixed_modalities",
    "mixed_modalities": "use_mixed_modalities",
    "multi_audios": "use_multi_audios",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("media, for models that take it")
    group.add_argument(
        "-q",
        "--query-type",
        type=lambda name: _OTHER_NAMES.get(name, name),
        choices=_QUERY_TYPES,
        metavar="TYPE",
        help=f"one of {', '.join(_QUERY_TYPES)} (default: whatever media is given)",
    )
    for kind in _KINDS:
        group.add_argument(
            f"--{kind}-path",
            type=Path,
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE",
            help=f"{kind} files to put before every prompt",
        )


def read_media(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The files, as parts of a chat message."""
    paths = {kind: getattr(args, f"{kind}_path") for kind in _KINDS}
    if args.query_type is not None:
        kinds = _QUERY_TYPES[args.query_type]
        if kinds and not any(paths[kind] for kind in kinds):
            flags = " or ".join(f"--{kind}-path" for kind in kinds)
            raise ConfigError(f"--query-type {args.query_type} needs {flags}")
        for kind in _KINDS:
            if paths[kind] and kind not in kinds:
                raise ConfigError(
                    f"--query-type {args.query_type} takes no --{kind}-path. "
                    "Leave --query-type out, or make it use_mixed_modalities"
                )
    try:
        return [{"type": kind, "data": p.read_bytes()} for kind in _KINDS for p in paths[kind]]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from error


def default_question(media: list[dict[str, Any]], listener: bool = False) -> str:
    """What a run without a prompt file asks. To a `listener`, the audio is the question."""
    kinds = list(dict.fromkeys(part["type"] for part in media))
    if listener and "audio" in kinds:
        return ""
    return f"Describe the {' and the '.join(kinds)}." if kinds else "Why is the sky blue?"
