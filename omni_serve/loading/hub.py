"""Model files, from a folder or from Hugging Face, where `owner/name@revision` pins a version."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

ANSWER_SECONDS = 10.0


def fetch(model: str, filename: str) -> Path:
    """One file of a folder or a hub repository. A cached file is used without the network."""
    if Path(model).expanduser().is_dir():
        path = Path(model).expanduser() / filename
        if not path.is_file():
            raise ConfigError(f"the folder {model} has no {filename}")
        return path
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"there is no folder {model}")
    repo, revision = split(model)
    with _getting(what := f"{filename} of {model}"):
        if cached := _cached(repo, revision, filename):
            return cached
    with downloading(what):
        return _download(repo, revision, filename)


def split(model: str) -> tuple[str, str | None]:
    """The repository or folder, and the revision that is pinned."""
    repo, _, revision = model.partition("@")
    return (repo, revision) if revision and not Path(model).expanduser().is_dir() else (model, None)


def _cached(repo: str, revision: str | None, filename: str) -> Path | None:
    """Unpinned, a file serves from whichever commit it was fetched at, wherever main is now."""
    from huggingface_hub import try_to_load_from_cache

    # Without that ref, all that is there was fetched for a pin.
    unpinned = not revision and (_storage(repo) / "refs/main").is_file()
    others = list(_storage(repo).glob("snapshots/*")) if unpinned else []
    others.sort(key=lambda snapshot: -snapshot.stat().st_mtime_ns)
    for version in [revision, *(snapshot.name for snapshot in others)]:
        if isinstance(path := try_to_load_from_cache(repo, filename, revision=version), str):
            return Path(path)
    return None


def _download(repo: str, revision: str | None, filename: str) -> Path:
    """Fetching by a branch's name moves the cache's ref, away from all the files before."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    if (ref := _storage(repo) / "refs" / (revision or "main")).is_file():
        if revision:
            revision = ref.read_text()
        else:  # a voice may be newer than the ref
            url, seconds = hf_hub_url(repo, filename), constants.HF_HUB_ETAG_TIMEOUT
            revision = get_hf_file_metadata(url, timeout=seconds).commit_hash
    return Path(hf_hub_download(repo, filename, revision=revision))


def _storage(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


@contextmanager
def downloading(what: str) -> Iterator[None]:
    """First asks whether the hub answers: its client would try for minutes, or for ever."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise ConfigError(
            f"cannot get {what}: it is not in the cache, and HF_HUB_OFFLINE is set. Run "
            "`omni-serve download` without that, or name a folder that holds the model"
        )
    log.warning("fetching %s", what)
    with _getting(what):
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
def _getting(what: str) -> Iterator[None]:
    """Turns a failure to get `what` into advice."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        cause = _summary(error.__cause__ or error)  # the hub's client blames the network for all
        raise ConfigError(
            f"cannot get {what}: {cause}. Check the name, the network and the free disk "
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


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
