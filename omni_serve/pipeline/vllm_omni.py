"""Converts a file of vLLM-Omni's into one of ours that extends a shipped pipeline.

vLLM-Omni has two formats: `stage_args`, which spells out the graph, and the later deploy format,
whose `stages` only tune a graph that the model implies. The class paths in them are never imported.

    Theirs                                   Ours
    model_stage, or stage_id 0, 1, 2         thinker, talker, vocoder
    a stage that stage_args leaves out       removed
    engine_input_source, input_connectors    input.from
    final_output, final_output_type          output
    devices, dtype, env, model               the same
    max_batch_size, max_num_seqs             max_batch_size
    max_num_batched_tokens                   max_batch_tokens, except on the vocoder
    num_replicas                             replicas
    default_sampling_params                  sampling, except on the vocoder; top_k -1 becomes 0
    base_config                              merged first, stage by stage

One warning lists all the other keys, which have no meaning here.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from omni_serve.config.schema import Sampling
from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.pipeline.document import Document, Key, Origin
from omni_serve.pipeline.layers import absolute, locate, read_document
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.wiring import SETTINGS

log = logging.getLogger("omni_serve")

_FAMILIES = {"qwen3omni": "qwen3-omni", "qwen25omni": "qwen2.5-omni"}
"""Our shipped pipelines, each by the letters and digits that mark its family in any name."""
_STAGES_BY_ID = dict(enumerate(["thinker", "talker", "vocoder"]))
_STAGE_NAMES = {"code2wav": "vocoder", "token2wav": "vocoder"}
_STAGE_KEYS = {
    "devices": "devices",
    "max_batch_size": "max_batch_size",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "num_replicas": "replicas",
    "dtype": "dtype",
    "env": "env",
}
_DTYPES = {"half": "float16", "float": "float32"}
_SAMPLING_KEY = "default_sampling_params"
_VLLM_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
"""A file that sets any sampling gets vLLM's defaults for the rest, and not our pipeline's."""


class _Entry(NamedTuple):
    """A value in their file, and where it was written."""

    value: Any
    origin: Origin


_Entries = dict[str, _Entry]


def is_vllm_omni_file(document: Document) -> bool:
    """Whether a file is in either of vLLM-Omni's formats."""
    data = document.data
    if "stage_args" in data or "base_config" in data:
        return True
    stages = data.get("stages")
    if not isinstance(stages, list):
        return False
    return any(isinstance(stage, dict) and "stage_id" in stage for stage in stages)


def convert(document: Document, path: Path, model: str | Path | None) -> Document:
    """Convert the file at `path`. The user's `model` may be needed to tell the family."""
    return _VllmOmniConverter(document, path).convert(model)


class _VllmOmniConverter:
    """Flattens their keys, and then takes each one out as it writes the equivalent of ours."""

    def __init__(self, document: Document, path: Path) -> None:
        self._path = path
        self._result = Document({}, {(): document.origins[()]})
        self._top_level: _Entries = {}
        self._stages: dict[int, _Entries] = {}
        self._unused: set[str] = set()
        self._flatten(document, [path])
        self._lists_all_stages = self._top_level.pop("stage_args", None) is not None
        self._top_level.pop("stages", None)

    def convert(self, model: str | Path | None) -> Document:
        self._spread_dtype()
        variant = self._top_level.get("pipeline")
        is_thinker_only = variant is not None and "thinker_only" in str(variant.value)
        family = self._find_family(self._convert_model(model))
        self._result.data["extends"] = family
        our_stages = read_document(locate(family, self._path.parent)).data["stages"]

        names = {id: _take_stage_name(id, entries) for id, entries in self._stages.items()}
        for id, entries in self._stages.items():
            name = names[id]
            origin = entries.pop("stage_id").origin
            if list(names.values()).count(name) > 1:
                raise ConfigError(f"{origin}: two stages are the {name}")
            self._result.origins["stages", name] = origin
            self._convert_source(name, entries, names)
            if self._lists_all_stages:
                self._convert_output(name, entries)
            self._convert_settings(name, entries, load_engine(our_stages[name]["engine"]).settings)

        for name in our_stages:
            is_left_out = self._lists_all_stages and name not in names.values()
            if is_left_out or (is_thinker_only and name != "thinker"):
                self._result.data.setdefault("stages", {})[name] = None
        unused = ", ".join(sorted({*self._unused, *self._top_level}))
        if unused:
            message = "%s is vLLM-Omni's, read as %s. These keys have no meaning here: %s"
            log.warning(message, self._path, family, unused)
        return self._result

    def _flatten(self, document: Document, files: list[Path]) -> None:
        """Collect a file's keys over those of its `base_config`, with one level for each stage."""
        base = document.data.pop("base_config", None)
        if base:
            path = absolute(str(base), files[-1].parent)
            if not path.is_file() or any(path.samefile(file) for file in files):
                raise document.error(("base_config",), f"{path} is missing, or leads back here")
            self._flatten(read_document(path), [*files, path])
        self._top_level |= _entries_of(document, (), document.data)

        list_key = "stage_args" if "stage_args" in document.data else "stages"
        stages = document.data.get(list_key) or []
        if not isinstance(stages, list):
            raise document.error((list_key,), "expected a list of stages")
        seen_ids = set()
        for index, stage in enumerate(stages):
            key = (list_key, index)
            id = stage.get("stage_id") if isinstance(stage, dict) else None
            if type(id) is not int or id in seen_ids:
                raise document.error(key, "each stage needs a `stage_id` of its own")
            seen_ids.add(id)
            entries = self._stages.setdefault(id, {})
            for name, entry in _entries_of(document, key, stage).items():
                is_section = isinstance(entry.value, dict)
                if is_section and name == _SAMPLING_KEY:
                    entries |= _entries_of(document, (*key, name), entry.value, prefix=f"{name}.")
                elif is_section and name in ("runtime", "engine_args"):
                    entries |= _entries_of(document, (*key, name), entry.value)
                else:
                    entries[name] = entry

    def _spread_dtype(self) -> None:
        """A top-level `dtype` applies to every stage, even one that the file does not list."""
        dtype = self._top_level.pop("dtype", None)
        if dtype is None:
            return
        if not self._lists_all_stages:
            for id in _STAGES_BY_ID:
                self._stages.setdefault(id, {"stage_id": _Entry(id, dtype.origin)})
        for entries in self._stages.values():
            entries.setdefault("dtype", dtype)

    def _take_everywhere(self, key: str) -> list[_Entry]:
        sections = [self._top_level, *self._stages.values()]
        return [entries.pop(key) for entries in sections if key in entries]

    def _convert_model(self, user_model: str | Path | None) -> str | None:
        """Keep the file's first `model`, and return the one that will be used."""
        entries = self._take_everywhere("model")
        if not entries:
            return None if user_model is None else str(user_model)
        first = entries[0]
        self._put(("model",), first)
        model = str(user_model or first.value)
        for other in entries:
            if other.value != first.value:
                message = "%s: model %s is not used: every stage reads one checkpoint, %s"
                log.warning(message, other.origin, other.value, model)
        return model

    def _find_family(self, model: str | None) -> str:
        """The shipped pipeline to extend: by the file's keys, or the model, or the file's name."""
        known = " and ".join(_FAMILIES.values())
        stated = self._take_everywhere("model_arch") + self._take_everywhere("pipeline")
        if stated:
            value, origin = stated[0]
            family = _family_named_in(value)
            problem = f"{origin}: there are engines for {known}, not for {value}"
        elif model is None:
            family = _family_named_in(self._path.name)
            problem = f"{self._path} does not say which model it is for. Add --model"
        else:
            # A hub id that names the family spares `check` the network.
            family = _family_named_in(model)
            if family and not Path(model).expanduser().is_dir():
                return family
            config_file = hub.fetch(model, "config.json")
            with hub.reading(config_file):
                model_type = json.loads(config_file.read_bytes()).get("model_type")
            family = _family_named_in(model_type)
            problem = f"{model} is a {model_type} model; vLLM-Omni's files are read for {known}"
        if family is None:
            raise ConfigError(problem)
        return family

    def _convert_source(self, name: str, entries: _Entries, names: dict[int, str]) -> None:
        connectors = entries.pop("input_connectors", None)
        entry = entries.pop("engine_input_source", None) or connectors
        if entry is None or not entry.value:
            return
        if (
            not self._lists_all_stages
        ):  # The deploy format may leave out a stage that it names here.
            names = _STAGES_BY_ID | names
        stage_by_label = {}
        for id, stage in names.items():
            stage_by_label[str(id)] = stage
            stage_by_label[f"from_stage_{id}"] = stage

        labels = [str(entry.value)]
        if isinstance(entry.value, list | dict):
            labels = [str(label) for label in entry.value]
        if len(labels) > 1 or labels[0] not in stage_by_label:
            raise ConfigError(f"{entry.origin}: {name} needs one source among the stages")
        source = stage_by_label[labels[0]]
        self._put(("stages", name, "input", "from"), _Entry(source, entry.origin))

    def _convert_output(self, name: str, entries: _Entries) -> None:
        is_final = entries.pop("final_output", None)
        output_type = entries.pop("final_output_type", None)
        if is_final is None or not is_final.value:
            stage_origin = self._result.origins["stages", name]
            self._put(("stages", name, "output"), _Entry(None, stage_origin))
        elif output_type is not None:
            self._put(("stages", name, "output"), output_type)

    def _convert_settings(self, name: str, entries: _Entries, honoured: frozenset[str]) -> None:
        """Convert a stage's remaining keys. `honoured` is the `settings` of our engine for it."""
        if name == "vocoder":  # Their budget counts codes and is never reached; ours counts frames.
            honoured -= {"max_batch_tokens"}
        sampling_prefix = f"{_SAMPLING_KEY}."
        if "sampling" in honoured and any(key.startswith(sampling_prefix) for key in entries):
            defaults = _Entry(dict(_VLLM_SAMPLING_DEFAULTS), self._result.origins["stages", name])
            self._put(("stages", name, "sampling"), defaults)

        for key, entry in entries.items():
            our_key = _STAGE_KEYS.get(key)
            if key.startswith(sampling_prefix) and "sampling" in honoured:
                self._convert_sampling_option(name, key.removeprefix(sampling_prefix), entry)
            elif key.startswith(sampling_prefix):
                self._unused.add(f"the {name}'s {_SAMPLING_KEY}")
            elif our_key is None:
                self._unused.add(key)
            elif our_key in SETTINGS and our_key not in honoured:
                self._unused.add(f"the {name}'s {key}")
            elif our_key == "dtype":
                dtype = _DTYPES.get(str(entry.value), entry.value)
                self._put(("stages", name, "dtype"), _Entry(dtype, entry.origin))
            else:
                self._put(("stages", name, our_key), entry)

    def _convert_sampling_option(self, name: str, option: str, entry: _Entry) -> None:
        if option not in Sampling.model_fields:
            self._unused.add(option)
            return
        if option == "top_k" and entry.value == -1:  # Both mean no limit.
            entry = _Entry(0, entry.origin)
        self._put(("stages", name, "sampling", option), entry)

    def _put(self, key: Key, entry: _Entry) -> None:
        """Write one of our keys with their origin, so that an error points into their file."""
        section = self._result.data
        for name in key[:-1]:
            section = section.setdefault(name, {})
        section[key[-1]] = entry.value
        self._result.origins[key] = entry.origin


def _entries_of(
    document: Document, key: Key, section: dict[str, Any], prefix: str = ""
) -> _Entries:
    entries = {}
    for name, value in section.items():
        if value is not None:
            entries[prefix + name] = _Entry(value, document.origin((*key, name)))
    return entries


def _take_stage_name(id: int, entries: _Entries) -> str:
    """Our name for one of their stages, from its `model_stage` or else its `stage_id`."""
    given, origin = entries.pop("model_stage", entries["stage_id"])
    name = _STAGE_NAMES.get(str(given), given)
    if name == id:
        name = _STAGES_BY_ID.get(id)
    if name not in _STAGES_BY_ID.values():
        raise ConfigError(f"{origin}: the stage {given!r} is no thinker, talker or code2wav")
    return name


def _family_named_in(name: object) -> str | None:
    letters_and_digits = re.sub(r"[^a-z0-9]", "", str(name).lower())
    for marker, family in _FAMILIES.items():
        if marker in letters_and_digits:
            return family
    return None
