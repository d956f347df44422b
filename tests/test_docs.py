"""The manual's links lead somewhere, and its commands and examples work.

A page's blocks run in order, in a folder that stands for a clone and holds a recording, `me.wav`:

- `sh` and `python` blocks must succeed, and `yaml` blocks must pass `omni-serve check`.
- `omni-serve serve` starts a server on a free port, which the page's later examples reach in
  place of port 8000.
- A comment `# prints: TEXT` is a promise about the block's output.

A comment on the line before a block changes that. `<!-- file: NAME -->` also saves the block under
that name. `<!-- not run: REASON -->` leaves it out, though its syntax and flags are still checked.
"""

import ast
import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from omni_serve import cli
from omni_serve.audio.decode import decode_audio
from tests import speaking
from tests.server.live import Server

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]

RUNNABLE = {"sh", "python", "yaml"}
ONLY_SHOWN = {"text", "json", "nginx"}
BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.S | re.M)
SERVE = re.compile(r"^((?:\w+=\S+ )*omni-serve serve\b[^#\n]*).*$", re.M)
ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")


@dataclass
class Block:
    language: str
    code: str
    mark: str

    @property
    def file_name(self):
        if self.mark.startswith("file: "):
            return self.mark.removeprefix("file: ")
        return None

    @property
    def is_run(self):
        return self.language in RUNNABLE and not self.mark.startswith("not run: ")


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [Block(language, code, mark) for mark, language, code in found]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Return the page's anchors, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags(text):
    return set(re.findall(r"--[a-z][\w-]*", text))


def links(page):
    without_code = re.sub(r"`[^`\n]+`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_anchors_and_named_files_exist(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"
    folders = "omni_serve|scripts|tests|examples|deploy|configs"
    named = re.findall(rf"\b(?:{folders})/[\w./-]*\w", page.read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_the_pages_that_the_source_names_exist():
    folders = ["omni_serve", "stage_processors", "configs", "deploy", "examples", "scripts"]
    missing = []
    for folder in folders:
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                named = re.findall(r"\bdocs/[\w-]+\.md", path.read_text(errors="replace"))
                missing += [(path, name) for name in named if not (ROOT / name).exists()]
    assert missing == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_block_is_well_formed_even_if_it_is_not_run(page, capsys):
    assert "```" not in prose(page), "an indented or unclosed block would never be run"
    for block in blocks(page):
        assert block.language in RUNNABLE | ONLY_SHOWN, block.code
        assert re.fullmatch(r"|file: \S+|not run: .+", block.mark)
        if block.language == "python":
            ast.parse(block.code)
        if block.language == "sh":
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
            for command, arguments in re.findall(r"^omni-serve (\w+)(.*)", block.code, re.M):
                with pytest.raises(SystemExit, match="0"):
                    cli.main([command, "--help"])
                assert flags(arguments) <= flags(capsys.readouterr().out)


class Reader:
    """Follows one page's examples, as someone at a terminal in a fresh clone would."""

    def __init__(self, folder):
        self.folder = folder
        self.server = None
        self.running = contextlib.ExitStack()
        for name in ("examples", "scripts"):
            (folder / name).symlink_to(ROOT / name)
        (folder / "me.wav").write_bytes(speaking.wav(speaking.speak("Hello there, how are you?")))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path}
        self.environment.pop("OMNI_SERVE_API_KEY", None)

    def follow(self, block):
        if block.file_name:
            (self.folder / block.file_name).write_text(block.code)
        if not block.is_run:
            return
        output = ""
        if block.language == "yaml":
            path = self.folder / (block.file_name or "example.yaml")
            path.write_text(block.code)
            assert cli.main(["check", "--config", str(path)]) == 0, block.code
        elif block.language == "python":
            output = self.run(sys.executable, block.code)
        else:
            output = self.run_shell(block.code)
        for promised in re.findall(r"# prints: (.*)", block.code):
            assert promised in output, block.code

    def run_shell(self, code):
        # `./omni-serve` only installs the package before it runs it, and that is done.
        code = code.replace("./omni-serve ", "omni-serve ")
        code = code.replace("omni-serve bench", "omni-serve bench --url http://localhost:8000")
        output = ""
        for part in SERVE.split(code):
            if SERVE.fullmatch(part):
                self.serve(part)
            else:
                output += self.run("bash", f"set -euo pipefail\n{part}")
        return output

    def serve(self, command):
        self.running.close()
        log = self.folder / "server.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-c", f"exec env {command} --port 0"],
                cwd=self.folder,
                env=self.environment,
                stderr=file,
            )
        self.running.enter_context(process)
        self.running.callback(process.terminate)
        self.server = Server(process, log)

    def run(self, interpreter, code):
        if ADDRESS.search(code):
            assert self.server, f"the page has started no server before this:\n{code}"
            code = ADDRESS.sub(f"127.0.0.1:{self.server.port}", code)
        done = subprocess.run(
            [interpreter, "-c", code],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        return done.stdout


PAGES_WITH_EXAMPLES = [page for page in MANUAL if any(block.is_run for block in blocks(page))]


@pytest.mark.models
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path):
    reader = Reader(tmp_path)
    with reader.running:
        for block in blocks(page):
            reader.follow(block)
    for path in tmp_path.iterdir():
        if path.suffix in (".wav", ".mp3", ".m4b"):
            assert decode_audio(path.read_bytes(), 24_000, 600).std() > 0.01, path.name
