"""Finds a transformers checkpoint, and downloads only the files that are needed."""

import json
from pathlib import Path
from typing import Any

from omni_serve.backends import hub

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "spk_dict.pt"]
_INDEX = "model.safetensors.index.json"


def checkpoint_folder(model: str) -> str:
    """What has been downloaded once is used without the network."""
    folder = hub.fetch(model, "config.json").parent
    if Path(model).expanduser().is_dir():
        return str(folder)
    from huggingface_hub import snapshot_download

    def download(patterns: list[str]) -> None:
        # A snapshot's folder is named for its commit, so all files are of one version.
        with hub.downloading(model):
            snapshot_download(
                model, revision=folder.name, allow_patterns=patterns, ignore_patterns="*/*"
            )

    # The weights come last, but another program may have fetched them without the tokenizer.
    if not all(
        (folder / name).is_file() for name in ["tokenizer_config.json", *_weight_files(folder)]
    ):
        download(_SMALL_FILES)
        download(_weight_files(folder))
    return str(folder)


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
