"""Shows the phonemes that a voice would say for a text, in this process and with no model."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from omni_serve.engines import Abilities, Context
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Chunk
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.types.request import Request
from omni_serve.voices.catalog import list_voices
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest


def phonemize(
    registry: VoiceRegistry,
    text: str | Iterable[str],
    voice: str | None,
    warn: Callable[[str], None],
) -> Iterator[str]:
    """Yield the phonemes of each sentence or clause, as the talker would be given them."""
    branch, name = registry.locate(voice)
    if branch is None or branch.reading_stage is None:
        raise InvalidRequest(f"no branch reads text in the voice {voice!r}", "voice")
    stage = registry.pipeline.stages[branch.reading_stage]
    engine = load_engine(stage.engine)
    phonemizer_of = cache(partial(engine.phonemizer, stage))
    if phonemizer_of(name) is None or not stage.input.processor:
        raise InvalidRequest(f"the engine {stage.engine} does not speak from phonemes", "voice")

    regions = {listed.id: listed.region for listed in list_voices(registry)}

    def locale_of(name: str) -> str | None:
        parts = (engine.language_of_voice(stage, name), regions.get(name.partition("#")[0]))
        return "-".join(filter(None, parts)) or None

    processor = load_processor(stage.input.processor)
    request = Request(
        id="phonemes",
        voice=name,
        verbatim=True,
        in_pieces=not isinstance(text, str),
        allowed_voices=registry.allowed_voices(
            registry.resolve(VoiceRequest(name=voice)), open=True
        ),
    )
    context = Context(
        request,
        declaration_of(processor).args.model_validate(stage.input.processor_args),
        abilities=Abilities(takes_phonemes=True, changes_voice=True),
        language_of=locale_of,
    )
    context.set_locale(locale_of(name or next(iter(regions), "")))

    for chunk in _chunks(text):
        for payload in processor(chunk, context):
            phonemizer = phonemizer_of(payload.get("voice") or name)
            if phonemizer and payload["text"]:
                yield phonemizer(payload)
    for warning in context.warnings:
        warn(warning)


def _chunks(text: str | Iterable[str]) -> Iterator[Chunk]:
    if isinstance(text, str):
        yield Chunk({"text": text}, last=True)
        return
    for piece in text:
        yield Chunk({"text": piece})
    yield Chunk({}, last=True)
