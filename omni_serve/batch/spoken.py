"""What the shipped processors make of a result's text before a talker says it."""

import re
from collections.abc import Iterable, Mapping

from omni_serve.batch.settings import Settings
from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.text import spoken_form
from omni_serve.voices.request import VoiceRequest

Pronunciations = dict[str, dict[str, str]]
"""By stage."""
_READERS = ("stage_processors.cascade:thinker2talker", "stage_processors.qwen3_tts:thinker2talker")


def pronunciations_of(pipeline: Pipeline, stages: Iterable[str], verbatim: bool) -> Pronunciations:
    """Has each of the stages that is known to read the very text that a result records."""
    found = {}
    for name in sorted(stages):
        given = pipeline.stages[name].input
        replied = given.source in pipeline.giving("text")
        direct = name in (pipeline.tasks.speak or ()) if verbatim else replied
        if given.processor in _READERS and direct:
            found[name] = given.processor_args.get("pronunciations", {})
    return found


def as_spoken(
    text: str, voice: VoiceRequest, own: Mapping[str, str], settings: Settings, omni: AsyncOmni
) -> str:
    """The words that the talker was given. One without such a processor gets the text itself."""
    choice = omni._voices.resolve(voice)
    stages = choice.branch.stages if choice.branch else ()
    readers = [*pronunciations_of(omni.pipeline, stages, settings.verbatim).values()]
    if not (readers and settings.spoken_form):
        return text.strip()
    language = omni.library.language_of(voice.name)
    if named := choice.value.language:  # only English has rules of its own
        language = "en" if re.search(r"\ben(glish)?\b", named, re.IGNORECASE) else "und"
    elif language is None and omni.library.languages(voice):
        language = "und"  # the model tells for itself
    return spoken_form(text, language, {**readers[0], **own})


def held_by(text: str, pronunciations: Pronunciations) -> Pronunciations:
    """Those that apply to the text. An earlier release may have recorded none: then, all."""
    held = {name: _held(text, own) if text else own for name, own in pronunciations.items() if own}
    return {name: own for name, own in held.items() if own}


def _held(text: str, pronunciations: Mapping[str, str]) -> dict[str, str]:
    # The reader itself is asked, in no language, since pronunciations come before those rules.
    plain = spoken_form(text, "und")
    rough = "".join(f"{text}{plain}".casefold().split())
    return {
        key: said
        for key, said in pronunciations.items()
        if "".join(key.casefold().split()) in rough
        and spoken_form(text, "und", {key: f"other {key}"}) != plain
    }
