"""Finds a transformers checkpoint, and downloads only the files that are needed."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_serve.errors import ConfigError
from omni_serve.loading import hub

log = logging.getLogger("omni_serve")

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "spk_dict.pt"]
_INDEX = "model.safetensors.index.json"


def checkpoint_folder(model: str) -> str:
    """What has been downloaded once is used without the network."""
    folder = hub.fetch(model, "config.json").parent
    if Path(model).expanduser().is_dir():
        return str(folder)
    # Another program may have fetched only some files. The hub's listing tells which exist.
    try:
        listed = _listing(model, folder)
    except ConfigError as error:
        # With neither a listing nor the network, a cache that has the weights may well be whole.
        if not all((folder / name).is_file() for name in _weight_files(folder)):
            raise
        log.warning("using %s from the cache unchecked: %s", model, error)
        return str(folder)
    _complete(model, folder, listed, _SMALL_FILES)
    if absent := [name for name in _weight_files(folder) if name not in listed]:
        raise ConfigError(
            f"{model} has no {absent[0]}, and only safetensors weights are fetched. For others, "
            "download the repository into a folder and name that"
        )
    _complete(model, folder, listed, _weight_files(folder))
    return str(folder)


def _listing(model: str, folder: Path) -> list[str]:
    """A snapshot's folder is named for its commit, so all files are of one version."""
    from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    repo, commit = hub.split(model)[0], folder.name
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    with hub.downloading(f"the list of the files of {model}"):
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
        listed = [file.path for file in tree]
        # Only this keeps the listing for the next start, but it says nothing if it gets none.
        snapshot_download(repo, revision=commit, allow_patterns="config.json")
    return listed


def _complete(model: str, folder: Path, listed: list[str], patterns: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    wanted = filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns=["*/*"])
    if missing := [name for name in wanted if not (folder / name).is_file()]:
        with hub.downloading(f"{', '.join(missing)} of {model}"):
            snapshot_download(hub.split(model)[0], revision=folder.name, allow_patterns=missing)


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
