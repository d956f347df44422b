#!/bin/sh
# Makes .venv, with omni-serve installed from this clone. Does nothing if it is up to date.
# $PYTHON names the interpreter for a new .venv. This script and ./omni-serve keep to what every
# POSIX shell has, because macOS has an old bash and none of GNU's tools.
set -eu
cd "$(dirname "$0")/.."

[ .venv/installed -nt pyproject.toml ] && exit 0
if [ ! -x .venv/bin/pip ]; then
    python=${PYTHON:-python3}
    # macOS comes with an older Python, for which pip would only say that it finds no torch.
    if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'; then
        echo "omni-serve needs Python 3.11 to 3.14, and $python is not one of them." \
            "Install one, and name it, as in: PYTHON=python3.13 ./omni-serve" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
# Pinned to the release that the tests have passed with. A torch that is there already is kept.
.venv/bin/python -c 'import torch' 2>/dev/null || .venv/bin/pip install 'torch==2.13.0' >&2
.venv/bin/pip install -e '.[dev]' >&2
touch .venv/installed
