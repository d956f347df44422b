#!/usr/bin/env bash
# Runs tests/smoke as a new user would meet the project: on the newest Python that pyproject.toml
# allows, with the newest release of every dependency, and with omni-serve built and installed
# rather than run from this clone. The interpreter comes from conda-forge, into $NEWEST_VENV or
# .venv-newest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# tests/test_packaging.py checks that this is the newest version within `requires-python`.
python_version=3.14
venv=${NEWEST_VENV:-$PWD/.venv-newest}

if [[ ! -x "$venv/bin/python$python_version" ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba to get Python $python_version from conda-forge." >&2
        exit 1
    fi
    # Without the build pattern, the solver may choose the free-threaded interpreter.
    micromamba create --quiet --yes --prefix "$venv" -c conda-forge \
        "python=$python_version.*=*_cp${python_version/./}" pip
fi
"$venv/bin/python" -m pip install --quiet --root-user-action=ignore uv

# setuptools keeps files in build/ that have left the sources, so the build starts from a copy.
source=$(mktemp -d)
cp -r omni_serve configs stage_processors pyproject.toml setup.py README.md LICENSE "$source"
# uv fetches the same wheels as pip, torch's CUDA build included, in a fraction of the time.
"$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" \
    --upgrade --reinstall-package omni-serve \
    "${source}[documents,vision,wyoming]" hypothesis pytest pytest-timeout
rm -r "$source"

# uv compiles nothing, and without cached bytecode every process starts slowly.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
export OMNI_SERVE_PYTHON=$venv/bin/python
# PyAV's newest releases need a newer Python than the main tests have, so the audio tests run too.
exec "$venv/bin/pytest" -o "testpaths=tests/smoke tests/audio" "$@"
