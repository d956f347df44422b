"""Starts and watches the servers that benchmarks measure: ours, and the peer in each layout."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from scripts.bench.support.report import cores

THIS_CLONE = Path(__file__).parents[3]
PEER = Path(__file__).parent / "peer"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP_K = 40
"""llama.cpp's default, which spares it a sort of the vocabulary. Both sides use it."""


@dataclass
class Contender:
    name: str
    url: str = ""
    text_url: str = ""
    """Where chat without audio goes."""
    roots: list[psutil.Process] = field(default_factory=list)

    def processes(self) -> list[psutil.Process]:
        return [one for root in self.roots for one in (root, *root.children(recursive=True))]

    def memory(self) -> dict[str, int]:
        """Bytes in all processes: rss counts a shared library in each, pss only once."""
        sizes = [process.memory_full_info() for process in self.processes()]
        return {kind: sum(getattr(s, kind, s.rss) for s in sizes) for kind in ("rss", "pss")}


def settle(contenders: Sequence[Contender]) -> None:
    """Wait until work left over from the last measurement has stopped."""
    processes = [process for one in contenders for process in one.processes()]
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.2)
        if sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.025:
            return
    sys.exit("a server still uses the CPU a minute after its last request")


def environment(clone: Path) -> dict[str, str]:
    """In which Python imports that clone's omni_serve, whatever is installed or in this folder."""
    return os.environ | {"PYTHONPATH": str(clone.resolve()), "PYTHONSAFEPATH": "1"}


@contextmanager
def ours(
    name: str, flags: Sequence[str], work: Path, clone: Path = THIS_CLONE
) -> Iterator[Contender]:
    command = [sys.executable, "-m", "omni_serve", "serve", *flags]
    with _server(command, work / f"{name}.log", environment(clone)) as (url, process):
        yield Contender(name, url, url, [process])


@contextmanager
def peer(threads: int, binaries: Path, work: Path, thinker: bool) -> Iterator[Contender]:
    """`threads` for llama.cpp and for each sentence, and as many sentences at once as fit."""
    contender = Contender(f"peer-t{threads}")
    glue = [sys.executable, str(PEER / "glued_server.py")]
    glue += ["--workers", str(cores() // threads), "--threads", str(threads)]
    with ExitStack() as stack:
        if thinker:
            text = stack.enter_context(llama(MODEL, threads, 16, binaries, work))
            contender.text_url, contender.roots = text.text_url, text.roots
            glue += ["--llm", contender.text_url]
        contender.url, process = stack.enter_context(_server(glue, work / f"glue-t{threads}.log"))
        contender.roots.append(process)
        yield contender


@contextmanager
def llama(model: str, threads: int, slots: int, binaries: Path, work: Path) -> Iterator[Contender]:
    """The slots share 16,384 positions."""
    command = [str(binaries / "llama-server"), "-m", str(_gguf(model, binaries, work))]
    command += f"--host 127.0.0.1 -np {slots} -c 16384 -t {threads}".split()
    command += f"--top-k {TOP_K} --min-p 0".split()
    with _server(command, work / f"llama-t{threads}.log") as (url, process):
        yield Contender(f"peer-t{threads}", text_url=url, roots=[process])


def _gguf(model: str, binaries: Path, work: Path) -> Path:
    quantised = work / f"{model.rpartition('/')[2]}-q8.gguf"
    if not quantised.exists():
        whole, partial = work / "f16.gguf", work / "q8.partial"
        subprocess.run([sys.executable, PEER / "make_gguf.py", model, whole], check=True)
        with (work / "quantize.log").open("w") as log:
            command = [binaries / "llama-quantize", whole, partial, Path("Q8_0")]
            subprocess.run(command, check=True, stdout=log, stderr=log)
        partial.replace(quantised)
        whole.unlink()
    return quantised


@contextmanager
def _server(
    command: list[str], log: Path, env: dict[str, str] | None = None
) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=output, stderr=output, env=env
        )
    try:
        with httpx.Client(trust_env=False) as client:
            while not _healthy(client, url):
                if process.poll() is not None:
                    ended = f"{' '.join(command)} ended with status {process.returncode}"
                    sys.exit(f"{ended}. {log} ends:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
        yield url, psutil.Process(process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()
        process.wait()


def _healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").status_code == 200
    except httpx.TransportError:
        return False
