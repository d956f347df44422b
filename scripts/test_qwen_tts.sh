#!/usr/bin/env bash
# Compares the Qwen3-TTS engines with their makers' package, qwen-tts. Arguments go to pytest.
# The tests run in the project's environment: $OMNI_SERVE_PYTHON, else .venv, else the python on the
# PATH. qwen-tts pins an older transformers, so it gets .venv-qwen-tts, unless $QWEN_TTS_PYTHON
# names a Python that has it.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${OMNI_SERVE_PYTHON:-$([[ -x .venv/bin/python ]] && echo "$PWD/.venv/bin/python" || command -v python)}

if [[ -z "${QWEN_TTS_PYTHON:-}" ]]; then
    QWEN_TTS_PYTHON=$PWD/.venv-qwen-tts/bin/python
    requirements=tests/models/qwen3_tts/requirements.txt
    if ! cmp -s "$requirements" .venv-qwen-tts/requirements.txt; then
        "$python" -m venv .venv-qwen-tts
        # The project's packages come after its own, so that both sides run the very same torch.
        packages='import sysconfig; print(sysconfig.get_path("purelib"))'
        "$python" -c "$packages" >"$("$QWEN_TTS_PYTHON" -c "$packages")/project.pth"
        install=("$QWEN_TTS_PYTHON" -m pip install --quiet --no-compile --no-warn-conflicts)
        "${install[@]}" -r "$requirements"
        "${install[@]}" --no-deps qwen-tts==0.1.1
        cp "$requirements" .venv-qwen-tts/requirements.txt
    fi
fi

unset PYTHONDONTWRITEBYTECODE
# At these sizes, threads only wait for each other.
export QWEN_TTS_PYTHON OMP_NUM_THREADS=1
exec "$python" -m pytest tests/models/qwen3_tts/test_parity.py "$@"
