"""Finds a transformers checkpoint, and downloads only the files that are needed."""

import json
from pathlib import Path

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


def _weight_files(folder: Path) -> list[str]:
    if not (folder / _INDEX).is_file():
        return ["model.safetensors"]
    with hub.reading(folder / _INDEX):
        files = json.loads((folder / _INDEX).read_bytes())["weight_map"]
    return sorted(set(files.values()))
