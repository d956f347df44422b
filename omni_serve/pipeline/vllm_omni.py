"""Reads vLLM-Omni's files as a layer over one of our shipped pipelines.

It has two formats: `stage_args`, which spells out the graph, and the later deploy format, whose
`stages` only tune a graph that the model implies. The class paths in them are never imported.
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
from omni_serve.pipeline.layers import absolute, locate, read
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.wiring import SETTINGS

log = logging.getLogger("omni_serve")

_FAMILIES = {"qwen3omni": "qwen3-omni", "qwen25omni": "qwen2.5-omni"}
_STAGES = ("thinker", "talker", "vocoder")
_STAGE_NAMES = {"code2wav": "vocoder", "token2wav": "vocoder"}
_KEYS = {
    "devices": "devices",
    "max_batch_size": "max_batch_size",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "num_replicas": "replicas",
    "dtype": "dtype",
    "env": "env",
}
_DTYPES = {"half": "float16", "float": "float32"}
# What vLLM does where a file is silent.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}


class _Item(NamedTuple):
    value: Any
    origin: Origin


_Items = dict[str, _Item]
_SAMPLING_PREFIX = "default_sampling_params."


def read_any(path: Path, model: str | None) -> Document:
    """A file in our format or in theirs, as ours. `model` may be needed to tell the family."""
    document = read(path)
    data, stages = document.data, document.data.get("stages")
    deploy = isinstance(stages, list) and any(
        "stage_id" in s for s in stages if isinstance(s, dict)
    )
    if not (deploy or "stage_args" in data or "base_config" in data):
        return document
    return _Import(path, document, model).result


class _Import:
    def __init__(self, path: Path, theirs: Document, model: str | None) -> None:
        self.result = Document({}, {(): theirs.origins[()]})
        self._top: _Items = {}
        self._stages: dict[int, _Items] = {}
        self._unused: set[str] = set()
        self._gather(theirs, [path])
        self._whole_graph = self._top.pop("stage_args", None) is not None
        self._top.pop("stages", None)
        if dtype := self._top.pop("dtype", None):  # it is every stage's
            for number in () if self._whole_graph else range(len(_STAGES)):
                self._stages.setdefault(number, {"stage_id": dtype._replace(value=number)})
            for items in self._stages.values():
                items.setdefault("dtype", dtype)
        text_only = "thinker_only" in str(self._top.get("pipeline", [""])[0])

        if named := self._take_everywhere("model"):
            self._put(("model",), named[0])
            model = model or str(named[0].value)
            for other in (item for item in named if item.value != named[0].value):
                message = "%s: model %s is not used: every stage reads one checkpoint, %s"
                log.warning(message, other.origin, other.value, model)
        family = self._family(path, model)
        self.result.data["extends"] = family
        ours = read(locate(family, path.parent)).data["stages"]
        names = {number: self._name(number, items) for number, items in self._stages.items()}
        for number, items in self._stages.items():
            if list(names.values()).count(names[number]) > 1:
                raise ConfigError(f"{items['stage_id'].origin}: two stages are the {names[number]}")
            self._wire(names[number], items, names)
            self._tune(names[number], items, load_engine(ours[names[number]]["engine"]).settings)
        for name in ours:
            absent = self._whole_graph and name not in names.values()
            if absent or (text_only and name != "thinker"):
                self.result.data.setdefault("stages", {})[name] = None
        unused = ", ".join(sorted({*self._unused, *self._top}))
        if unused:
            message = "%s is vLLM-Omni's, read as %s. These keys have no meaning here: %s"
            log.warning(message, path, family, unused)

    def _gather(self, theirs: Document, files: list[Path]) -> None:
        """Flatten the sections of each stage, over those of the file's `base_config`."""
        if base := theirs.data.pop("base_config", None):
            path = absolute(str(base), files[-1].parent)
            if not path.is_file() or any(path.samefile(file) for file in files):
                raise theirs.error(("base_config",), f"{path} is missing, or leads back here")
            self._gather(read(path), [*files, path])
        self._top |= _items(theirs, (), theirs.data)
        key = "stage_args" if "stage_args" in theirs.data else "stages"
        entries, seen = theirs.data.get(key) or [], set()
        if not isinstance(entries, list):
            raise theirs.error((key,), "expected a list of stages")
        for index, entry in enumerate(entries):
            number = entry.get("stage_id") if isinstance(entry, dict) else None
            if type(number) is not int or number in seen:
                raise theirs.error((key, index), "each stage needs a `stage_id` of its own")
            seen.add(number)
            items = self._stages.setdefault(number, {})
            for name, item in _items(theirs, (key, index), entry).items():
                sampling = name == _SAMPLING_PREFIX[:-1]
                if (sampling or name in ("runtime", "engine_args")) and isinstance(
                    item.value, dict
                ):
                    prefix = _SAMPLING_PREFIX if sampling else ""
                    items |= _items(theirs, (key, index, name), item.value, prefix)
                else:
                    items[name] = item

    def _take_everywhere(self, key: str) -> list[_Item]:
        return [items.pop(key) for items in (self._top, *self._stages.values()) if key in items]

    def _family(self, path: Path, model: str | None) -> str:
        known = " and ".join(_FAMILIES.values())
        stated = self._take_everywhere("model_arch") + self._take_everywhere("pipeline")
        if stated:
            value, origin = stated[0]
            if family := _family_in(value):
                return family
            raise ConfigError(f"{origin}: there are engines for {known}, not for {value}")
        if model is None:
            if family := _family_in(path.name):
                return family
            raise ConfigError(f"{path} does not say which model it is for. Add --model")
        # A hub id that names the family spares `check` the network.
        if not Path(model).expanduser().is_dir() and (family := _family_in(model)):
            return family
        file = hub.fetch(model, "config.json")
        with hub.reading(file):
            kind = json.loads(file.read_bytes()).get("model_type")
        if family := _family_in(kind):
            return family
        raise ConfigError(f"{model} is a {kind} model; vLLM-Omni's files are read for {known}")

    def _name(self, number: int, items: _Items) -> str:
        given, origin = items.pop("model_stage", items["stage_id"])
        name = _STAGE_NAMES.get(str(given), given)
        if name == number and 0 <= number < len(_STAGES):
            name = _STAGES[number]
        if name not in _STAGES:
            raise ConfigError(f"{origin}: the stage {given!r} is no thinker, talker or code2wav")
        return name

    def _wire(self, name: str, items: _Items, names: dict[int, str]) -> None:
        start = items.pop("stage_id").origin
        self.result.origins["stages", name] = start
        connectors = items.pop("input_connectors", None)
        item = items.pop("engine_input_source", None) or connectors
        if item is not None and item.value:
            sources = item.value if isinstance(item.value, list | dict) else [item.value]
            # The deploy format may leave out a stage that it does not tune.
            known = names if self._whole_graph else dict(enumerate(_STAGES)) | names
            by_label = {f"{prefix}{n}": known[n] for n in known for prefix in ("", "from_stage_")}
            first, *more = map(str, sources)
            if more or first not in by_label:
                raise ConfigError(f"{item.origin}: {name} needs one source among the stages")
            self._put(("stages", name, "input", "from"), item._replace(value=by_label[first]))
        if self._whole_graph:
            final, kind = items.pop("final_output", None), items.pop("final_output_type", None)
            if not (final and final.value):
                self._put(("stages", name, "output"), _Item(None, start))
            elif kind is not None:
                self._put(("stages", name, "output"), kind)

    def _tune(self, name: str, items: _Items, honoured: frozenset[str]) -> None:
        if name == "vocoder":  # their budget counts codes and is set never to bind; ours is frames
            honoured -= {"max_batch_tokens"}
        if "sampling" in honoured and any(key.startswith(_SAMPLING_PREFIX) for key in items):
            start = self.result.origins["stages", name]
            self._put(("stages", name, "sampling"), _Item(dict(_SAMPLING), start))
        for key, (value, origin) in items.items():
            ours = _KEYS.get(key)
            if (option := key.removeprefix(_SAMPLING_PREFIX)) != key:
                if "sampling" not in honoured:
                    self._unused.add(f"the {name}'s {_SAMPLING_PREFIX[:-1]}")
                elif option not in Sampling.model_fields:
                    self._unused.add(option)
                else:
                    value = 0 if option == "top_k" and value == -1 else value
                    self._put(("stages", name, "sampling", option), _Item(value, origin))
            elif ours is None:
                self._unused.add(key)
            elif ours in SETTINGS and ours not in honoured:
                self._unused.add(f"the {name}'s {key}")
            else:
                value = _DTYPES.get(str(value), value) if ours == "dtype" else value
                self._put(("stages", name, ours), _Item(value, origin))

    def _put(self, key: Key, item: _Item) -> None:
        section = self.result.data
        for name in key[:-1]:
            section = section.setdefault(name, {})
        section[key[-1]] = item.value
        self.result.origins[key] = item.origin


def _items(document: Document, at: Key, section: dict[str, Any], prefix: str = "") -> _Items:
    return {
        prefix + key: _Item(value, document.origin((*at, key)))
        for key, value in section.items()
        if value is not None
    }


def _family_in(name: object) -> str | None:
    letters = re.sub(r"[^a-z0-9]", "", str(name).lower())
    return next((family for mark, family in _FAMILIES.items() if mark in letters), None)
