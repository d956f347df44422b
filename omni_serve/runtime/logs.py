"""The one format in which the front process and its stages write their log."""

import logging
import os
import sys
import warnings

_LIBRARIES_WITH_HANDLERS = ("transformers", "huggingface_hub")
_DATE_FORMAT = "%Y-%m-%dT%H:%M:%S%z"

_has_timestamps = False


class _LibraryLogger(logging.Logger):
    """Sends a library's records to our handler alone, though the library installs its own."""

    def addHandler(self, handler: logging.Handler) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        if name == "propagate":
            value = True
        super().__setattr__(name, value)


def configure_logging(level: int, timestamps: bool) -> None:
    """Write this process's log to standard error. Call it before any model's library is imported.

    A server's lines have `timestamps`. `level` applies to omni-serve's own lines.
    """
    global _has_timestamps
    _has_timestamps = timestamps
    line_format = "%(levelname)s %(message)s"
    if timestamps:
        line_format = f"%(asctime)s {line_format}"
    logging.basicConfig(format=line_format, datefmt=_DATE_FORMAT)
    logging.getLogger("omni_serve").setLevel(level)


def has_timestamps() -> bool:
    """Whether this process's lines have timestamps, so that its stages' lines should too."""
    return _has_timestamps


def capture_library_logs() -> None:
    """After `configure_logging`, give what libraries write the same format, and hide their bars."""
    warnings.formatwarning = _warning_in_one_line
    logging.captureWarnings(True)
    logging.setLoggerClass(_LibraryLogger)
    for name in _LIBRARIES_WITH_HANDLERS:
        logging.getLogger(name)
    logging.setLoggerClass(logging.Logger)

    # Only someone who waits at a terminal for a command's download has a use for a bar.
    if _has_timestamps or not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ["TQDM_DISABLE"] = "1"


def _warning_in_one_line(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    line: str | None = None,
) -> str:
    """Python's own format adds a line of source and an empty one, neither with a timestamp."""
    return " ".join(f"{filename}:{lineno}: {category.__name__}: {message}".split())
