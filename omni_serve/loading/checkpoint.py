"""Finds a transformers checkpoint, downloads only the files that are needed, and reads them."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_serve.errors import ConfigError
from omni_serve.loading import hub

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("omni_serve")

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "spk_dict.pt"]
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_TRUSTED_TOKENIZER_CLASSES = {
    "llama": ("GPT2Tokenizer", "PreTrainedTokenizerFast", "TokenizersBackend"),
    "qwen2": ("Qwen2Tokenizer",),
    "qwen3": ("Qwen2Tokenizer",),
}
"""By model type, the classes that AutoTokenizer uses when a checkpoint names them."""


def checkpoint_folder(model: str) -> str:
    """Returns the folder of a checkpoint. What was downloaded once is used without the network."""
    folder = hub.fetch(model, "config.json").parent
    if Path(model).expanduser().is_dir():
        return str(folder)

    # Another program may have fetched only some files. The hub's listing tells which exist.
    try:
        repo_files = _list_repo_files(model, folder)
    except ConfigError as error:
        # With neither a listing nor the network, a cache that has the weights may well be whole.
        if not all((folder / name).is_file() for name in weight_files(folder)):
            raise
        log.warning("using %s from the cache unchecked: %s", model, error)
        return str(folder)

    _download_missing(model, folder, repo_files, _SMALL_FILES)
    weights = weight_files(folder)
    for name in weights:
        if name not in repo_files:
            raise ConfigError(
                f"{model} has no {name}, and only safetensors weights are fetched. For others, "
                "download the repository into a folder and name that"
            )
    _download_missing(model, folder, repo_files, weights)
    return str(folder)


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the safetensors files that transformers would load from a folder.

    That is `model.safetensors` if it is there, and otherwise the shards that the index lists.
    """
    if (folder / _SINGLE_FILE).is_file():
        return [_SINGLE_FILE]
    weight_map = read_json(str(folder), _SHARD_INDEX).get("weight_map", {})
    return sorted(set(weight_map.values())) or [_SINGLE_FILE]


def _list_repo_files(model: str, folder: Path) -> list[str]:
    from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    repo, _ = hub.split(model)
    # A snapshot's folder is named for its commit, so all the files are of one version.
    commit = folder.name
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    with hub.downloading(f"the list of the files of {model}"):
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
        repo_files = [file.path for file in tree]
        # Only this call caches the listing for the next start, but it is silent if it gets none.
        snapshot_download(repo, revision=commit, allow_patterns="config.json")
    return repo_files


def _download_missing(model: str, folder: Path, repo_files: list[str], patterns: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    wanted = filter_repo_objects(repo_files, allow_patterns=patterns, ignore_patterns=["*/*"])
    missing = [name for name in wanted if not (folder / name).is_file()]
    if not missing:
        return
    repo, _ = hub.split(model)
    with hub.downloading(f"{', '.join(missing)} of {model}"):
        snapshot_download(repo, revision=folder.name, allow_patterns=missing)


def read_json(folder: str, name: str) -> dict[str, Any]:
    """Returns one of a checkpoint's JSON files, or an empty dict if it has no such file."""
    path = Path(folder, name)
    with hub.reading(path):
        if not path.is_file():
            return {}
        return json.loads(path.read_bytes())


def load_tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    with hub.reading(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
    # Older checkpoints keep the template that knows media in the processor's own file.
    template = read_json(folder, "chat_template.json").get("chat_template")
    if template:
        tokenizer.chat_template = template
    return tokenizer


def load_text_tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    """Returns the tokenizer that AutoTokenizer would, if possible without it: it imports torch."""
    import transformers

    model_type = read_json(folder, "config.json").get("model_type", "")
    settings = read_json(folder, "tokenizer_config.json")
    class_name = settings.get("tokenizer_class", "")
    if class_name not in _TRUSTED_TOKENIZER_CLASSES.get(model_type, ()) or "auto_map" in settings:
        class_name = "AutoTokenizer"
    with hub.reading(folder):
        return getattr(transformers, class_name).from_pretrained(folder)


def eos_token_ids(folder: str) -> list[int]:
    """Returns the tokens that end a reply, as transformers' `generate` would find them."""
    settings = read_json(folder, "generation_config.json") or read_json(folder, "config.json")
    return as_ids(settings.get("eos_token_id"))


def as_ids(value: int | list[int] | None) -> list[int]:
    """Turns a setting such as `eos_token_id`, which may name any number of tokens, into a list."""
    if value is None:
        return []
    if isinstance(value, int):
        return [value]
    return list(value)
