"""Finds a transformers checkpoint, and downloads only the files that are needed."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_serve.backends import hub
from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "spk_dict.pt"]
_INDEX = "model.safetensors.index.json"


def checkpoint_folder(model: str) -> str:
    """What has been downloaded once is used without the network."""
    folder = hub.fetch(model, "config.json").parent
    if not Path(model).expanduser().is_dir():
        _complete(model, folder, _SMALL_FILES)
        _complete(model, folder, _weight_files(folder))
    return str(folder)


def _complete(model: str, folder: Path, patterns: list[str]) -> None:
    """Another program may have fetched only some files. The hub's listing tells which exist."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import filter_repo_objects

    # A snapshot's folder is named for its commit, so all files are of one version.
    commit = folder.name
    chosen: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
    missing = None
    with suppress(CachedRepoTreeNotFoundError):
        listed = [file.path for file in get_cached_repo_tree(model, revision=commit)]
        missing = [n for n in filter_repo_objects(listed, **chosen) if not (folder / n).is_file()]
    if missing == []:
        return
    try:
        with hub.downloading(f"{', '.join(missing or ['the files'])} of {model}"):
            snapshot_download(model, revision=commit, **chosen)
    except ConfigError as error:
        # With neither a listing nor the network, a cache that has the weights may well be whole.
        if missing or not all((folder / name).is_file() for name in _weight_files(folder)):
            raise
        log.warning("using %s from the cache unchecked: %s", model, error)


def read_json(folder: str, name: str) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    path = Path(folder, name)
    with hub.reading(path):
        return json.loads(path.read_bytes()) if path.is_file() else {}


def load_tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    with hub.reading(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
    # Older checkpoints keep the template that knows media in the processor's own file.
    if template := read_json(folder, "chat_template.json").get("chat_template"):
        tokenizer.chat_template = template
    return tokenizer


def as_ids(value: int | list[int] | None) -> list[int]:
    """A setting such as `eos_token_id`, which may name any number of tokens."""
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _weight_files(folder: Path) -> list[str]:
    files = read_json(str(folder), _INDEX).get("weight_map", {})
    return sorted(set(files.values())) or ["model.safetensors"]
