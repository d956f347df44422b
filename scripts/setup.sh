#!/usr/bin/env bash
# Makes .venv, with omni-serve installed from this clone. Does nothing if it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

[ .venv/installed -nt pyproject.toml ] && exit 0
"${PYTHON:-python3}" -m venv .venv
# Pinned to the release that the tests have passed with. A torch that is there already is kept.
.venv/bin/python -c 'import torch' 2>/dev/null || .venv/bin/pip install 'torch==2.13.0' >&2
.venv/bin/pip install -e '.[dev]' >&2
touch .venv/installed
