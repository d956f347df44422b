"""`omni-serve serve` as a process. Standard library only: tests/clients uses it too."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
TINY = str(Path(__file__).with_name("tiny.yaml"))
PYTHON = os.environ.get("OMNI_SERVE_PYTHON", sys.executable)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        eventually(lambda: "serving on" in self.log or process.poll() is not None, 500)
        assert process.poll() is None, self.log
        self.url = re.search(r"serving on (\S+)", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(name)]
        assert values, f"there is no metric {name}"
        return sum(values)

    def wait_for_requests(self, count):
        eventually(lambda: self.metric("omni_requests_in_flight") == count)


@contextlib.contextmanager
def serving(*flags, config=TINY, env=None):
    command = [PYTHON, "-m", "omni_serve", "serve", "--config", config, "--port", "0", *flags]
    inherited = {key: value for key, value in os.environ.items() if key != "OMNI_SERVE_API_KEY"}
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(command, cwd=ROOT, stderr=log, env={**inherited, **(env or {})})
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()
