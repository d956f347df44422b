"""Finds the source of a user's own engines and processors, so that an edit remakes its results.

Imports are read from the source and not from `sys.modules`, because an engine imports most of what
it needs only when its stage starts, in another process.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from omni_serve.config.schema import Stage
from omni_serve.engines import BUILT_IN
from omni_serve.pipeline.plugins import shipped

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class _SourceFile:
    path: Path
    import_root: Path
    """The folder in which the file's absolute imports are looked for."""


def digests(stages: Iterable[Stage]) -> list[str]:
    """The hashes of the files that the stages name, and of those that they import from nearby.

    Our own files are left out, so that an upgrade makes nothing again.
    """
    pending: list[_SourceFile] = []
    for stage in stages:
        for reference in (stage.engine, stage.input.processor):
            if reference and reference not in BUILT_IN:
                pending.extend(_named_file(reference))
    sources: dict[Path, bytes] = {}
    while pending:
        file = pending.pop()
        if file.path in sources or _is_shipped(file.path):
            continue
        sources[file.path] = file.path.read_bytes()
        if file.path.suffix == ".py":
            pending.extend(_imported_files(file, sources[file.path]))
    return sorted(hashlib.sha256(source).hexdigest() for source in sources.values())


def _is_shipped(path: Path) -> bool:
    """In a clone, users keep their processors beside ours. Ours are those that we name in YAML."""
    if path.parent == shipped("stage_processors"):
        return path.stem == "__init__" or f"stage_processors.{path.stem}:" in _shipped_yaml()
    return path.is_relative_to(_PACKAGE)


@cache
def _shipped_yaml() -> str:
    return "".join(path.read_text("utf-8") for path in shipped("configs").glob("*.yaml"))


def _named_file(reference: str) -> Iterator[_SourceFile]:
    """The file of `module:name` or `file.py:name`. Loading the pipeline has imported it."""
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        path = Path(where).resolve()
        yield _SourceFile(path, path.parent)
        return
    package, _, module = where.partition(".")
    beside_ours = shipped("stage_processors") / f"{module}.py"
    if package == "stage_processors" and beside_ours.is_file():
        yield _SourceFile(beside_ours, beside_ours.parent.parent)
        return
    origin = getattr(sys.modules.get(where), "__file__", None)
    if origin and Path(origin).is_file():  # A module in a zip has no file of its own.
        path = Path(origin).resolve()
        depth = where.count(".")
        if path.stem == "__init__":
            depth += 1
        yield _SourceFile(path, path.parents[depth])


def _imported_files(file: _SourceFile, source: bytes) -> Iterator[_SourceFile]:
    try:
        tree = ast.parse(source, file.path)
    except SyntaxError:
        return  # The stage that imports it reports the error.
    # What lies beside an installed package is a library, so only the package's own files count.
    own_package = None
    if file.import_root.name in ("site-packages", "dist-packages"):
        own_package = file.import_root / file.path.relative_to(file.import_root).parts[0]
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for imported in _candidates(node, file):
            is_library = own_package is not None and not imported.path.is_relative_to(own_package)
            if imported.path.is_file() and not is_library:
                yield imported


def _candidates(node: ast.Import | ast.ImportFrom, file: _SourceFile) -> Iterator[_SourceFile]:
    """Each file that the import statement could load, whether it exists or not."""
    modules = [alias.name for alias in node.names]
    # Each place to look in comes with the import root of what is found there.
    places = [(file.import_root, file.import_root), (Path.cwd(), Path.cwd())]
    if isinstance(node, ast.ImportFrom):
        modules = [f"{node.module or ''}.{name}" for name in (*modules, "__init__")]
        if node.module:
            modules.append(node.module)
        if node.level:
            package = file.path.parent.joinpath(*[".."] * (node.level - 1)).resolve()
            places = [(package, file.import_root)]
    for folder, import_root in places:
        for module in modules:
            path = folder.joinpath(*module.split("."))
            yield _SourceFile(path.with_name(f"{path.name}.py"), import_root)
            yield _SourceFile(path / "__init__.py", import_root)
