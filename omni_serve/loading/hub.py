"""Gets model files from a folder or from Hugging Face. `owner/name@revision` pins a version."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

ANSWER_SECONDS = 10.0


def fetch(model: str, filename: str) -> Path:
    """Returns one file of a folder or a hub repository. A cached file needs no network."""
    if Path(model).expanduser().is_dir():
        path = Path(model).expanduser() / filename
        if not path.is_file():
            raise ConfigError(f"the folder {model} has no {filename}")
        return path
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"there is no folder {model}")
    repo, revision = split(model)
    what = f"{filename} of {model}"
    with _explaining_download_errors(what):
        cached = _find_cached(repo, revision, filename)
    if cached:
        return cached
    with downloading(what):
        return _download(repo, revision, filename)


def is_cached(model: str, filename: str) -> bool:
    """Whether `fetch` would find this file of a hub repository without the network."""
    return _find_cached(*split(model), filename) is not None


def split(model: str) -> tuple[str, str | None]:
    """Returns a model's repository or folder, and the revision that it pins, if any."""
    repo, _, revision = model.partition("@")
    if revision and not Path(model).expanduser().is_dir():
        return repo, revision
    return model, None


def _find_cached(repo: str, revision: str | None, filename: str) -> Path | None:
    """Without a pinned revision, a file serves from whichever commit it was fetched at.

    This reads the cache's documented layout, because the hub's client is slow to import.
    """
    storage = _storage(repo)
    ref = storage / "refs" / (revision or "main")
    commit = revision or "main"
    if ref.is_file():
        commit = ref.read_text()
    snapshots = [storage / "snapshots" / commit]
    # If the cache has no ref for main, everything in it was fetched for a pinned revision.
    if not revision and ref.is_file():
        others = storage.glob("snapshots/*")
        snapshots += sorted(others, key=lambda snapshot: -snapshot.stat().st_mtime_ns)
    for snapshot in snapshots:
        if (snapshot / filename).is_file():
            return snapshot / filename
    return None


def _download(repo: str, revision: str | None, filename: str) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Fetching by a branch's name would move the cache's ref away from the files fetched before.
    # So if there is a ref, the file is fetched by its commit.
    ref = _storage(repo) / "refs" / (revision or "main")
    if ref.is_file():
        if revision:
            revision = ref.read_text()
        else:  # The file, such as a new voice, may be newer than the ref.
            url = hf_hub_url(repo, filename)
            revision = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    return Path(hf_hub_download(repo, filename, revision=revision))


def _storage(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


@contextmanager
def downloading(what: str) -> Iterator[None]:
    """Wraps a download of `what`, and turns its failure into a ConfigError with advice.

    It first checks that the hub answers, because the hub's client would keep trying for minutes.
    """
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise ConfigError(
            f"cannot get {what}: it is not in the cache, and HF_HUB_OFFLINE is set. Run "
            "`omni-serve download` without that, or name a folder that holds the model"
        )
    log.warning("fetching %s", what)
    with _explaining_download_errors(what):
        try:
            get_session().head(constants.ENDPOINT, timeout=ANSWER_SECONDS, follow_redirects=False)
        except Exception as error:
            log.warning("the hub does not answer: %s", _summary(error))
            raise ConfigError(
                f"cannot get {what}: it is not in the cache, and the hub does not answer "
                f"({_summary(error)}). Run `omni-serve download` with a network, or name a folder "
                "that holds the model"
            ) from error
        yield


@contextmanager
def _explaining_download_errors(what: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        # The hub's client blames the network for everything, so its cause says more.
        cause = _summary(error.__cause__ or error)
        raise ConfigError(
            f"cannot get {what}: {cause}. Check the name, the network and the free disk "
            "space, set HF_TOKEN if the model is gated, or name a folder that holds the model"
        ) from error


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns a failure to parse a model's files into a ConfigError with advice."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            raise ConfigError(
                f"there is not enough memory to load {path}: {_summary(error)}. Stop other "
                "programs that use it, give the stage other `devices`, or choose a smaller model"
            ) from error
        raise ConfigError(
            f"cannot load {path}: {_summary(error)}. If a file is damaged, delete it (and what it "
            "links to) and get it again"
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return True
    # Outside its own allocator for GPUs, torch has no type for this error.
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def _summary(error: BaseException) -> str:
    message = " ".join(str(error).split())[:400].rstrip(".")
    return f"{type(error).__name__}: {message}"
