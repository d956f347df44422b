#!/usr/bin/env bash
# Runs tests/arm, which compares this x86 machine with two ARM processors that QEMU emulates: a
# Cortex-A72, as in a Raspberry Pi 4, and a Cortex-A76, as in a Pi 5, which adds dot products.
# It needs Debian's `qemu-user`. Debian's Python for ARM and the dependencies' ARM wheels are
# unpacked into $ARM_ROOT or .venv-arm, and nothing else on this machine changes.
# With --quick as the first argument, the real models are left out. Other arguments go to
# pytest, which runs in $OMNI_SERVE_PYTHON or .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v qemu-aarch64 >/dev/null; then
    echo "Install the emulator first: apt-get install --no-install-recommends qemu-user" >&2
    exit 1
fi
[[ -n ${OMNI_SERVE_PYTHON:-} ]] || scripts/setup.sh
python=${OMNI_SERVE_PYTHON:-$PWD/.venv/bin/python}
export ARM_ROOT=${ARM_ROOT:-$PWD/.venv-arm}
system=$ARM_ROOT/system

# apt is given a state of its own, in which nothing is installed, so that it fetches every library.
unpack_python() {
    local state=$ARM_ROOT/apt package
    local options=(
        -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    )
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$system"
    done
    rm -r "$state"
}

install_wheels() {
    local version
    version=$(readlink "$system/usr/bin/python3")
    "$ARM_ROOT/tools/bin/uv" pip install --quiet --system-certs --only-binary :all: \
        --python-platform aarch64-manylinux_2_36 --python-version "${version#python}" \
        --target "$system/usr/lib/python3/dist-packages" "$@"
}

# Installs this clone without torch. The libraries that decide results get their versions on x86.
install_dependencies() {
    "$python" -m venv --without-pip "$ARM_ROOT/tools"
    "$python" -m pip --python "$ARM_ROOT/tools" install --quiet --root-user-action=ignore uv
    "$python" -m pip list --format freeze |
        grep -E '^(llvmlite|numpy|onnxruntime|piper-tts|soxr|transformers)==' >"$ARM_ROOT/versions.txt"
    install_wheels --editable . --no-binary omni-serve --excludes <(echo torch) \
        --constraints "$ARM_ROOT/versions.txt"
}

# Makes $ARM_ROOT/NAME/usr/bin/python. That script gives Python its own path as `sys.executable`,
# so the stages' processes are emulated too. QEMU looks for every absolute path in $ARM_ROOT/NAME
# first, and so Python finds ARM's libraries, and the /proc/cpuinfo that Linux would give it.
make_machine() {
    local name=$1 part=$2 features=$3 core
    local machine=$ARM_ROOT/$name
    mkdir -p "$machine/proc" "$machine/usr/bin"
    ln -sfn "$system/usr/lib" "$machine/usr/lib"
    ln -sfn "$(dirname "$(find "$system" -path '*/lib/ld-linux-aarch64.so.1')")" "$machine/lib"
    for ((core = 0; core < $(nproc --all); core++)); do
        printf '%s\t: %s\n' processor "$core" Features "$features" "CPU implementer" 0x41 \
            "CPU architecture" 8 "CPU variant" 0x0 "CPU part" "$part" "CPU revision" 0
        echo
    done >"$machine/proc/cpuinfo"
    printf '#!/usr/bin/env bash\nexec qemu-aarch64 -cpu %q -L %q -0 "$0" %q "$@"\n' \
        "$name" "$machine" "$system/usr/bin/python3" >"$machine/usr/bin/python"
    chmod +x "$machine/usr/bin/python"
}

if [[ ! $ARM_ROOT/installed -nt pyproject.toml ]]; then
    unpack_python
    install_dependencies
    make_machine cortex-a72 0xd08 "fp asimd evtstrm crc32 cpuid"
    make_machine cortex-a76 0xd0b "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp \
cpuid asimdrdm lrcpc dcpop asimddp"
    touch "$ARM_ROOT/installed"
fi

if [[ ${1:-} == --quick ]]; then
    set -- -m 'not models' "${@:2}"
else
    # Whisper needs torch. This release is older than pyproject.toml allows. But from 2.11 on, the
    # wheels for ARM bring gigabytes of CUDA libraries, and 2.10 crashes on a Cortex-A72.
    install_wheels torch==2.9.1
fi

# Compiling a module again in every process is very slow under emulation.
unset PYTHONDONTWRITEBYTECODE
exec "$python" -m pytest -o testpaths=tests/arm "$@"
