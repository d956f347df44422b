"""Brings the results that earlier releases wrote, in formats 1 and 2, to format 3.

Those formats recorded only a hash of what shaped a result. A line's structure is upgraded as it is
read. Its recipe can be told only by a run with the settings that made it, so each run works out the
hash that the earlier release would have written for its own settings, and a result with that hash
gets the run's recipe. Until then the result stays, with no recipe.

Nothing here may follow a change elsewhere: the values below, and the pipelines in
`configs/format-1` and `configs/format-2`, are what those releases had.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import av
from pydantic import BaseModel

from omni_serve.batch import own_code
from omni_serve.batch.documents.book import Book
from omni_serve.batch.documents.paragraphs import is_direction
from omni_serve.batch.manifest import FORMAT, Record, ResultKeys, checksum
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.prompts import paragraph_ids
from omni_serve.batch.recipe import MAX_TOKENS
from omni_serve.batch.settings import CAPTION_FORMATS, RunSettings, stages_for
from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import BUILT_IN
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.pipeline.plugins import shipped
from omni_serve.pipeline.routes import Routes
from omni_serve.text import pronunciations_in
from omni_serve.text.tags import Tag, TagScanner, named_voices
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest

PipelineLoader = Callable[[Path], Pipeline]
"""Loads the run's pipeline, with the shipped files that it extends taken from another folder."""

# The keys that the hashes covered, each with the default at which it was left out.
_STAGE_DEFAULTS: dict[str, object] = {
    "engine": None,
    "model": None,
    "output": None,
    "dtype": "auto",
    "env": {},
    "python": None,
    "system_prompt": None,
    "chat_template_kwargs": None,
    "engine_args": {},
}
_INPUT_DEFAULTS: dict[str, object] = {"source": None, "processor": None, "processor_args": {}}
_SAMPLING_DEFAULTS: dict[str, object] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "max_tokens": 256,
    "stop": [],
    "seed": None,
}
_VOICE_DEFAULTS: dict[str, object] = {
    "transcript": None,
    "x_vector_only": False,
    "description": None,
    "language": None,
    "whole_text": None,
    "max_frames": None,
}
_SPEED_ONLY_ARGS = ("graphs", "cache_share")
_READERS = ("stage_processors.cascade:thinker2talker", "stage_processors.qwen3_tts:thinker2talker")
_WAV_BYTES_PER_SECOND = 48_000
_LONGEST_PAUSE = 3.0
_MAX_OPEN_TAGS = 8
_MARKDOWN_SIGN = re.compile(
    r"[*`|]|\\(?=[^\w\s\[<])|(?<![^\W_])_|_(?![^\W_])|~(?=~)|(?<!\\)<(?=[\w/!?])|&(?=#?\w+;)"
    r"|(?<=\]):|^[#>+~-]",
    re.MULTILINE,
)


def upgrade_records(records: list[Record], folder: Path) -> Iterator[Record]:
    """Gives each line a key, and checksums of its files as they are now."""
    keys = ResultKeys()
    for record in sorted(records, key=lambda record: record["index"]):
        record["format"] = FORMAT
        record["migrated_from"] = 1
        if record["fingerprint"].startswith("2-"):
            record["migrated_from"] = 2
        record["key"] = keys.next(record["id"], record["prompt"])
        record["recipe"] = None
        record["checksums"] = {}
        for name in record["files"]:
            data = b""
            if (folder / name).is_file():
                data = (folder / name).read_bytes()
            record["checksums"][name] = checksum(data)
        if record["wav"]:
            _expect_written_size(record, record["wav"], folder)
        yield record


def _expect_written_size(record: Record, name: str, folder: Path) -> None:
    """An audio file of another size than was written must not pass for whole."""
    found = record["checksums"][name]
    size = found["bytes"]
    written_bytes = record.get("bytes")
    if written_bytes:
        found["bytes"] = written_bytes
    else:
        least_bytes = round(_WAV_BYTES_PER_SECOND * ((record["seconds"] or 0) - 0.001))
        found["bytes"] = max(found["bytes"], least_bytes)
    if 0 < size < found["bytes"] and _is_complete_wav(folder / name):
        found["head_crc32"] = 0  # An editor shortened it, so it must not pass for a torn copy.


def _is_complete_wav(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(8)
    return header == b"RIFF" + ((path.stat().st_size - 8) % 2**32).to_bytes(4, "little")


def is_joined_file(path: Path, records: list[Record]) -> bool:
    """Whether the file is as long as these results are with pauses between them.

    Earlier releases kept no list of their joined files, and nothing else tells one from a user's.
    """
    try:
        with av.open(path) as file:
            seconds = (file.duration or 0) / av.time_base
    except av.FFmpegError:
        return False
    speech = sum(record["seconds"] or 0 for record in records)
    pauses = sum(_LONGEST_PAUSE / record.get("speed", 1.0) for record in records)
    return speech <= seconds <= speech + pauses


def follow_paragraphs(
    older: dict[str, Record], all_keys: set[str], items: list[BatchItem], book: Book
) -> None:
    """Gives each older result of a paragraph the key that the paragraph has now."""
    new_keys = dict(zip(paragraph_ids(released_texts(book)), (i.key for i in items), strict=True))
    moves = {key: new_keys[r["id"]] for key, r in older.items() if r["id"] in new_keys}
    # A result stays where it is if its new key belongs to another that stays.
    while True:
        staying = all_keys - moves.keys()
        blocked = [key for key, new_key in moves.items() if new_key in staying]
        if not blocked:
            break
        for key in blocked:
            del moves[key]
    for key, new_key in moves.items():
        older[key]["key"] = new_key


def recover_recipes(
    older: Iterable[Record],
    items: list[BatchItem],
    settings: RunSettings,
    load_pipeline: PipelineLoader,
    book: Book | None,
) -> None:
    """Gives a recipe to each older result that these settings made."""

    @cache
    def releases(format: int) -> list[_Release]:
        found = []
        # In a clone, a user may have made the results with edits in the shipped files themselves.
        for folder in (shipped("configs") / f"format-{format}", shipped("configs")):
            with suppress(ConfigError):  # It uses something newer, so it made no such result.
                found.append(_Release(format, load_pipeline(folder), settings))
        return found

    bodies = [item.body for item in items]
    if book:
        texts = released_texts(book)
        bodies = [body | {"prompt": text} for body, text in zip(bodies, texts, strict=True)]
    by_key = {record["key"]: record for record in older if record["files"]}
    for item, body in zip(items, bodies, strict=True):
        record = by_key.get(item.key)
        if record is None:
            continue
        makers = (one for one in releases(record["migrated_from"]) if one.made(record, item, body))
        then = next(makers, None)
        if then is None:
            continue
        recipe = item.recipe.as_json()
        recipe["stages"] = {name: dict(values) for name, values in recipe["stages"].items()}
        for name, values in recipe["stages"].items():
            # A reply that the old default limit cut is made again under the new one.
            if MAX_TOKENS in values and record["finish_reason"] == "length":
                values[MAX_TOKENS] = then.max_tokens(name) or values[MAX_TOKENS]
        record["recipe"] = recipe
        record["fingerprint"] = item.fingerprint
        record.pop("pronunciations", None)
        applied = then.applied_pronunciations(record, item)
        if applied:
            record["pronunciations"] = applied
        if book:
            record["id"] = item.prompt.id
            record["prompt"] = item.prompt.content
            record["text"] = item.prompt.content


class _Release:
    """Works out fingerprints as the releases of one format did."""

    def __init__(self, format: int, pipeline: Pipeline, settings: RunSettings) -> None:
        self._format = format
        self._pipeline = pipeline
        self._settings = settings
        self._routes = Routes(pipeline)
        self._registry = VoiceRegistry(pipeline, self._routes.branches)
        self._stages_of = cache(self._stage_names)
        self._voice_of = cache(self._voice)
        self._shared = cache(self._shared_digest)
        self._own_code = cache(self._own_code_digests)

    def max_tokens(self, stage: str) -> int | None:
        if stage not in self._pipeline.stages:
            return None
        return _without_defaults(self._pipeline.stages[stage].sampling, _SAMPLING_DEFAULTS).get(
            "max_tokens", _SAMPLING_DEFAULTS["max_tokens"]
        )

    def made(self, record: Record, item: BatchItem, body: dict[str, Any]) -> bool:
        """Whether that release, to which the item's prompt was `body`, gave it this fingerprint."""
        applied = self.applied_pronunciations(record, item)
        # The last release of format 2 listed the pronunciations that applied, and left the table
        # out of the hash. Before it, the whole table was in the hash, and may have grown since.
        if "spoken_text" in record:
            listed = {
                name: pronunciations_in(record["text"] or "", table)
                for name, table in record.get("pronunciations", {}).items()
            }
            if {name: table for name, table in listed.items() if table} != applied:
                return False
            tables = ["absent"]
        elif applied:
            tables = ["whole"]
        else:
            tables = ["whole", "empty", "absent"]
        # Captions and an unasked seed no longer make a result stale, but they were in the hash.
        suffixes = [os.path.splitext(name)[1][1:] for name in record["files"]]
        captions = next((kind for kind in CAPTION_FORMATS if kind in suffixes), None)
        return any(
            record["fingerprint"] in self._fingerprints(item.voice, body, seed, captions, table)
            for seed in (item.seed, record["seed"], None)
            for table in tables
        )

    def applied_pronunciations(self, record: Record, item: BatchItem) -> dict[str, dict[str, str]]:
        """By stage. Where a result has no text, every entry may have applied."""
        by_stage = {}
        for name in self._readers(self._stages_of(item.voice)):
            applied = self._pipeline.stages[name].input.processor_args.get("pronunciations", {})
            if record["text"]:
                applied = pronunciations_in(record["text"], applied)
            if applied and self._settings.spoken_form:
                by_stage[name] = applied
        return by_stage

    def _fingerprints(
        self,
        request: VoiceRequest,
        body: dict[str, Any],
        seed: int | None,
        captions: str | None,
        table: str,
    ) -> list[str]:
        voice = self._voice_of(request)
        stages = self._stages_of(request)
        if self._format == 1:
            shared = self._shared(frozenset(self._pipeline.stages), stages, captions, table)
            return [_digest([shared, body, voice, seed])]

        tagged = named_voices(body.get("prompt", ""))
        if tagged and self._settings.spoken_form:
            default = self._pipeline.default_voice
            mapped = {name.lower(): own or default for name, own in self._pipeline.voices.items()}
            voice = [voice, [mapped.get(name.lower(), name) for name in tagged]]
        shared = self._shared(stages, stages, captions, table)
        with_and_without_code = [_digest([shared, self._own_code(stages)]), shared]
        return [f"2-{_digest([one, body, voice, seed])}" for one in with_and_without_code]

    def _stage_names(self, voice: VoiceRequest) -> frozenset[str]:
        return frozenset(stages_for(self._registry.resolve(voice), self._settings, self._routes))

    def _own_code_digests(self, stages: frozenset[str]) -> list[str]:
        return own_code.digests(self._pipeline.stages[name] for name in stages)

    def _readers(self, stages: frozenset[str]) -> Iterator[str]:
        """The stages that applied their pronunciations to the text that a result records."""
        for name in sorted(stages):
            stage_input = self._pipeline.stages[name].input
            if self._settings.verbatim:
                reads_the_text = name in (self._pipeline.tasks.speak or ())
            else:
                reads_the_text = stage_input.source in self._pipeline.stages_with_output("text")
            if reads_the_text and stage_input.processor in _READERS:
                yield name

    def _voice(self, request: VoiceRequest) -> object:
        """What stood for the voice in a fingerprint."""
        if self._format == 1:
            pipeline = self._pipeline
            name = pipeline.voices.get(request.name or "", request.name) or pipeline.voice
            options = request.model_dump(exclude={"name"}, exclude_defaults=True)
            if options:
                return [name, options]
            return name

        voice = self._registry.resolve(request)
        name = self._registry.locate(request.name)[1]
        values = {key: getattr(voice.value, key) for key in _VOICE_DEFAULTS}
        options = {key: value for key, value in values.items() if value != _VOICE_DEFAULTS[key]}
        if voice.source is None and not options:
            return name
        try:
            data = voice.source and voice.source.read(self._pipeline.limits.max_voice_bytes + 1)
        except InvalidRequest:
            data = None  # The recording is gone, so no fingerprint will match.
        return [name, data, options]

    def _shared_digest(
        self, covered: frozenset[str], used: frozenset[str], captions: str | None, table: str
    ) -> str:
        """The hash of the stages and the flags, which all of a run's prompts shared."""
        settings = self._settings
        flags: dict[str, object] = {
            "modalities": settings.modalities,
            "voice": None,
            "seed": None,
            "verbatim": settings.verbatim,
            "spoken_form": settings.spoken_form,
            "captions": captions,
            "media": settings.media,
        }
        if settings.format != "wav":
            flags["format"] = settings.format
        if settings.sample_rate != 24_000:
            flags["sample_rate"] = settings.sample_rate

        readers = set(self._readers(used))
        stages = {}
        for name in covered:
            stage = self._pipeline.stages[name]
            args = dict(stage.input.processor_args)
            if name in readers and table == "empty":
                args["pronunciations"] = {}
            elif name in readers and table == "absent":
                args.pop("pronunciations", None)
            stages[name] = _stage_values(stage, args)
        return _digest([stages, flags])


def _stage_values(stage: Stage, processor_args: dict[str, Any]) -> dict[str, Any]:
    engine_args = dict(stage.engine_args)
    if stage.engine in BUILT_IN:
        for key in _SPEED_ONLY_ARGS:
            engine_args.pop(key, None)
    stage_input = stage.input.model_copy(update={"processor_args": processor_args})
    values = _without_defaults(
        stage.model_copy(update={"engine_args": engine_args}), _STAGE_DEFAULTS
    )
    sections = {
        "input": _without_defaults(stage_input, _INPUT_DEFAULTS),
        "sampling": _without_defaults(stage.sampling, _SAMPLING_DEFAULTS),
    }
    return values | {key: section for key, section in sections.items() if section}


def _without_defaults(section: BaseModel, defaults: dict[str, object]) -> dict[str, Any]:
    """The keys that the YAML sets to something else than their default of that time."""
    given = section.model_dump(include=set(defaults), exclude_unset=True)
    return {key: value for key, value in given.items() if value != defaults[key]}


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=_json_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _json_stand_in(value: object) -> str:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return repr(value)


def released_texts(book: Book) -> list[str]:
    """The prompt of each paragraph as format 2 knew it, from which its id and hash came.

    A paragraph was one Markdown string then, with its signs escaped and the tags that were in
    force repeated before it.
    """
    open_tags: list[Tag] = []
    prompts = []
    for paragraph in book.paragraphs:
        if paragraph.parsed is None:
            prompts.append(paragraph.text)
            continue
        for text in paragraph.tags_before:
            _released_text(text, open_tags)
        prompts.append(_released_text(paragraph.text, open_tags))
    return prompts


def _released_text(text: str, open_tags: list[Tag]) -> str:
    """Return the prompt for `text`, and bring `open_tags` up to date."""
    parts = [tag.source for tag in open_tags]
    for found in TagScanner().feed(text, last=True):
        in_ssml = any(tag.name == "speak" for tag in open_tags)
        source = found.source if isinstance(found, Tag) else found
        if in_ssml or (isinstance(found, Tag) and is_direction(found)):
            parts.append(source)
        else:
            parts.append(_MARKDOWN_SIGN.sub(r"\\\g<0>", source).replace("](", "] ("))
        if isinstance(found, Tag) and found.kind != "link" and found.name in ("speak", "voice"):
            _track_open_tags(found, open_tags)
    return "".join(parts)


def _track_open_tags(tag: Tag, open_tags: list[Tag]) -> None:
    if tag.closes:
        for index in reversed(range(len(open_tags))):
            if open_tags[index].kind == "element" and open_tags[index].name == tag.name:
                del open_tags[index:]
                return
    elif tag.opens:
        if tag.kind == "command" and open_tags and open_tags[-1].kind == "command":
            open_tags.pop()
        open_tags.append(tag)
        del open_tags[:-_MAX_OPEN_TAGS]
