#!/usr/bin/env bash
# Runs tests/clients: Pipecat, LiveKit, the Agents SDK and schemathesis against a live server.
# They pin many packages, so they get an environment of their own. The server runs from the
# project's: $OMNI_SERVE_PYTHON, else .venv, else the python on the PATH. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z "${OMNI_SERVE_PYTHON:-}" ]]; then
    OMNI_SERVE_PYTHON=$([[ -x .venv/bin/python ]] && echo "$PWD/.venv/bin/python" || command -v python)
fi
export OMNI_SERVE_PYTHON
venv=${CLIENTS_VENV:-$PWD/.venv-clients}
requirements=tests/clients/requirements.txt

if ! cmp -s "$requirements" "$venv/requirements.txt"; then
    "$OMNI_SERVE_PYTHON" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet uv
    "$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" -r "$requirements"
    cp "$requirements" "$venv/requirements.txt"
fi
exec "$venv/bin/python" -m pytest --confcutdir tests/clients -o testpaths=tests/clients "$@"
