"""The language that a document declares, and the voice that suits it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from omni_serve.batch.manifest import Record
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.types.catalog import split_language_tag
from omni_serve.types.voice import LANGUAGE_CODES
from omni_serve.voices.catalog import voice_for_language
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry
from omni_serve.voices.request import VoiceRequest

log = logging.getLogger("omni_serve")

_THREE_LETTER_CODES = {
    "ar": "ara",
    "ca": "cat",
    "cs": "ces cze",
    "da": "dan",
    "de": "deu ger",
    "el": "ell gre",
    "en": "eng",
    "es": "spa",
    "fa": "fas per",
    "fi": "fin",
    "fr": "fra fre",
    "hi": "hin",
    "hu": "hun",
    "it": "ita",
    "ja": "jpn",
    "ko": "kor",
    "nl": "nld dut",
    "no": "nor nob",
    "pl": "pol",
    "pt": "por",
    "ro": "ron rum",
    "ru": "rus",
    "sv": "swe",
    "tr": "tur",
    "uk": "ukr",
    "vi": "vie",
    "zh": "zho chi",
}
"""ISO 639-2's codes, which libraries' EPUBs have, for each code that voices go by."""
_CODES = LANGUAGE_CODES | {
    long_code: code
    for code, long_codes in _THREE_LETTER_CODES.items()
    for long_code in long_codes.split()
}
_NO_LANGUAGE = ("und", "mul", "zxx", "mis", "unk")


def language_tag(declared: str | None) -> str | None:
    """Return a language as a tag such as "pt-BR", or None if what is declared names none."""
    language, dash, subtags = (declared or "").strip().replace("_", "-").partition("-")
    language = _CODES.get(language.lower(), language.lower())
    tag = language + dash + subtags
    if language in _NO_LANGUAGE or not re.fullmatch(r"[a-z]{2,3}(?:-[A-Za-z0-9]{1,8}){0,4}", tag):
        return None
    return tag


def voice_for_document(
    language: str | None,
    request: VoiceRequest,
    registry: VoiceRegistry,
    pipeline_chose_voice: Callable[[], bool],
    kept_results: Iterable[Record],
) -> VoiceRequest:
    """Return the request with a voice for the document's language, or warn that it has another.

    A voice that the user chose stays, and so does the one in which `kept_results` were made, since
    a change would remake them all.
    """
    if language is None or request.explicit_language:
        return request
    voice = registry.resolve(request)
    voice_language = registry.language_of(request.name)
    if voice_language is None or _same_language(voice_language, language):
        return request

    name = _name_of(voice, registry)
    better_voice = voice_for_language(registry, language)
    if better_voice is None:
        advice = "This pipeline has no voice for it"
    elif request.name or voice.kind or pipeline_chose_voice():
        advice = f"--voice {better_voice} speaks it"
    elif any(_is_in_voice(record, voice.display_name) for record in kept_results):
        advice = f"The folder was begun in that voice. --voice {better_voice} remakes it"
    else:
        notice = f"the document declares the language {language}, so it is read by {better_voice}"
        way_back = f"If that cannot be downloaded, or is not wanted, give --voice {name}"
        log.warning("%s. %s", notice, way_back)
        return request.model_copy(update={"name": better_voice})
    mismatch = f"the document declares the language {language}, but its voice, {name}, speaks"
    log.warning("%s %s. %s", mismatch, voice_language, advice)
    return request


@contextmanager
def explaining_chosen_voice(asked: VoiceRequest, chosen: VoiceRequest) -> Iterator[None]:
    """Reword the failure of a voice that the document chose, which would blame `--voice`."""
    try:
        yield
    except ConfigError as error:
        cause = error.__cause__
        is_of_voice = isinstance(cause, InvalidRequest) and cause.param == "voice"
        if chosen.name == asked.name or not is_of_voice:
            raise
        raise ConfigError(
            f"the voice for the document's language, {chosen.name}, cannot be loaded. Choose "
            f"another with --voice, or fetch it with `omni-serve download --set "
            f"voice={chosen.name}`. The cause: {str(cause).removeprefix('voice: ')}"
        ) from error


def _name_of(voice: ResolvedVoice, registry: VoiceRegistry) -> str:
    """Return what `--voice` calls a voice. The model's own is the first that it offers."""
    return voice.display_name or next(iter(registry.abilities(voice.branch).voices), "NAME")


def _same_language(first_tag: str, second_tag: str) -> bool:
    return split_language_tag(first_tag)[0] == split_language_tag(second_tag)[0]


def _is_in_voice(record: Record, name: str | None) -> bool:
    return not record["error"] and record["voice"] in (name, None)
