"""Finds the source of a user's own engines and processors, without running any of it."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from omni_serve.config.schema import Stage
from omni_serve.engines import BUILT_IN
from omni_serve.pipeline.plugins import shipped

_PACKAGE = Path(__file__).resolve().parent.parent
OUR_PROCESSORS = {"__init__", "cascade", "qwen2_5_omni", "qwen3_omni", "qwen3_tts"}
"""In a clone, a user may keep others in the same folder."""


def digests(stages: Iterable[Stage]) -> list[str]:
    """Of each file that the stages name, and of those that these import from beside them.

    Our own files are left out, so that an upgrade makes nothing again.
    """
    named = (name for s in stages for name in (s.engine, s.input.processor) if name)
    waiting = [found for name in named if name not in BUILT_IN for found in _named(name)]
    sources: dict[Path, bytes] = {}
    while waiting:
        file, root = waiting.pop()
        if file not in sources and not _is_ours(file):
            sources[file] = file.read_bytes()
            waiting += _imported(file, root, sources[file]) if file.suffix == ".py" else []
    return sorted(hashlib.sha256(source).hexdigest() for source in sources.values())


def _is_ours(file: Path) -> bool:
    if file.parent == shipped("stage_processors"):
        return file.stem in OUR_PROCESSORS
    return file.is_relative_to(_PACKAGE)


def _named(reference: str) -> Iterator[tuple[Path, Path]]:
    """Its file, and the folder from which it was imported. Loading the pipeline has done that."""
    where = reference.rpartition(":")[0]
    package, _, module = where.partition(".")
    if where.endswith(".py"):
        yield Path(where).resolve(), Path(where).resolve().parent
    elif package == "stage_processors" and (file := shipped(package) / f"{module}.py").is_file():
        yield file, file.parent.parent
    elif origin := getattr(sys.modules.get(where), "__file__", None):
        file = Path(origin).resolve()
        if file.is_file():  # not in a zip
            yield file, file.parents[where.count(".") + (file.stem == "__init__")]


def _imported(file: Path, root: Path, source: bytes) -> Iterator[tuple[Path, Path]]:
    # Among installed packages, what lies beside it is a library.
    installed = root.name in ("site-packages", "dist-packages")
    inside = root / file.relative_to(root).parts[0] if installed else None
    try:
        tree = ast.parse(source, file)
    except SyntaxError:
        return  # whatever does import it says so
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names, starts = [alias.name for alias in node.names], [(root, root), (Path.cwd(),) * 2]
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{name}" for name in (*names, "__init__")]
            names += [node.module] if node.module else []
            if node.level:
                starts = [(file.parent.joinpath(*[".."] * (node.level - 1)).resolve(), root)]
        for start, new_root in starts:
            for path in (start.joinpath(*name.split(".")) for name in names):
                for found in (path.with_name(f"{path.name}.py"), path / "__init__.py"):
                    if found.is_file() and (inside is None or found.is_relative_to(inside)):
                        yield found, new_root
