"""pyproject.toml tells the truth about what the package needs."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OUR_PACKAGES = ["omni_serve", "configs", "stage_processors"]


def imported_modules(path):
    """The top-level modules that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def declared_for_users():
    requirements = list(PROJECT["dependencies"])
    for extra, listed in PROJECT["optional-dependencies"].items():
        if extra not in ("dev", "compare"):
            requirements += listed
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def test_every_import_is_a_dependency_or_in_an_extra():
    declared = declared_for_users()
    providers = packages_distributions()
    undeclared = {}
    for package in OUR_PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            for module in imported_modules(path):
                if module in sys.stdlib_module_names or module in OUR_PACKAGES:
                    continue
                # An extra that is not installed here, such as vllm, goes by its module's name.
                names = providers.get(module, [module])
                if declared.isdisjoint(map(canonicalize_name, names)):
                    undeclared[module] = str(path.relative_to(ROOT))
    assert undeclared == {}


def test_the_smoke_test_runs_on_the_newest_python_that_is_allowed():
    script = (ROOT / "scripts/test_newest.sh").read_text()
    minor = int(re.search(r"^python_version=3\.(\d+)$", script, re.MULTILINE)[1])
    allowed = SpecifierSet(PROJECT["requires-python"])
    assert f"3.{minor}" in allowed
    assert f"3.{minor + 1}" not in allowed
