"""Model files, from a folder or from Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_serve.errors import ConfigError


def fetch(model: str, filename: str) -> Path:
    """One file of a folder or a hub repository. A cached file is used without the network."""
    if Path(model).expanduser().is_dir():
        path = Path(model).expanduser() / filename
        if not path.is_file():
            raise ConfigError(f"the folder {model} has no {filename}")
        return path
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"there is no folder {model}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with downloading(f"{filename} of {model}"):
        cached = try_to_load_from_cache(model, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, filename))


@contextmanager
def downloading(what: str) -> Iterator[None]:
    """Turns a failure to get `what` into advice."""
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"cannot get {what}: {_summary(error)}. Check the name, the network and the free disk "
            "space, set HF_TOKEN if the model is gated, or name a folder that holds the model"
        ) from error


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns a failure to parse a model's files into advice."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"cannot load {path}: {_summary(error)}. If a file is damaged, delete it (and what it "
            "links to) and get it again"
        ) from error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
