"""Runs `omni-serve run` with a client that starts no stage, and answers each prompt with a tone."""

import asyncio
import json
import resource
import signal
import zlib
from contextlib import contextmanager

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.cli import main
from omni_serve.errors import StageError
from omni_serve.types.results import Result, Word
from omni_serve.types.verdict import Fault, Verdict


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextmanager
def files_no_larger_than(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Workspace:
    """A folder to run in. Its attributes steer the client, and `made` tells what it was asked."""

    def __init__(self, path):
        self.path = path
        self.out = path / "out"
        self.made = []
        self.failing = set()
        self.cut = set()
        self.replies = {}
        self.interrupt_at = None
        self.verified = []
        self.missing_words = {}
        """For a text, how many words each take in turn lacks. None stands for Ctrl-C."""
        self.draws_noise = True
        self.samples = 24_000
        self.next_seed = 1000

    def run(self, prompts, *flags, file="prompts.jsonl"):
        """Returns the exit status. The prompts are read verbatim unless a flag is `--chat`."""
        (self.path / file).write_text("".join(f"{json.dumps(prompt)}\n" for prompt in prompts))
        mode = [] if "--chat" in flags else ["--verbatim"]
        flags = [flag for flag in flags if flag != "--chat"]
        self.made = []
        self.verified = []
        return main(["run", f"--txt-prompts={file}", "--output-wav=out", *mode, *flags])

    def resume(self, prompts, *flags):
        """Returns the prompts that had to be made."""
        assert self.run(prompts, "--resume", *flags) == 0
        return self.made

    def manifest(self):
        return read_lines(self.out / "manifest.jsonl")

    def files(self):
        paths = (path for path in self.out.rglob("*") if path.is_file())
        return {str(path.relative_to(self.out)): path.read_bytes() for path in paths}

    def client(self, pipeline, **options):
        omni = ToneClient(pipeline, **options)
        omni.workspace = self
        return omni


class ToneClient(AsyncOmni):
    async def start(self, stages, warm_up):
        pass

    def stream(self, prompt, *, seed, voice, modalities, **options):
        if seed is None:
            self.workspace.next_seed += 1
            seed = self.workspace.next_seed
        return ToneStream(self.workspace, prompt, seed, voice.name, "audio" in modalities)

    async def verify(self, result, **options):
        self.workspace.verified.append(result.text)
        count = (self.workspace.missing_words.get(result.text) or [0]).pop(0)
        if count is None:
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()
        if isinstance(count, Exception):
            raise count
        missing = Fault("missing", " ".join(["word"] * count), "", 0.5, 0.5)
        return Verdict([missing] * bool(count), result.text)


class ToneStream:
    def __init__(self, workspace, prompt, seed, voice, with_audio):
        self.workspace = workspace
        self.prompt = prompt
        self.seed = seed
        self.voice = voice
        self.with_audio = with_audio

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        pass

    async def result(self):
        workspace = self.workspace
        text = self.prompt["prompt"]
        workspace.made.append(text)
        # Later prompts end first, as they may in a real batch.
        for _ in range(20 - len(workspace.made)):
            await asyncio.sleep(0)
        if text == workspace.interrupt_at:
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()
        if text in workspace.failing:
            raise StageError("told to fail")
        # The tone's phase tells every take from every other.
        take = repr(
            [text, workspace.draws_noise and self.seed, self.voice, self.prompt.get("speed")]
        )
        phase = zlib.crc32(take.encode()) / 2**32 * 2 * np.pi
        gain = {"soft.": 0.02, "loud.": 0.9, "too loud": 1.5}.get(text, 0.2)
        audio = (gain * np.sin(np.arange(workspace.samples) / 10 + phase)).astype(np.float32)
        return Result(
            text=workspace.replies.get(text, text),
            reasoning="",
            tool_calls=[],
            token_ids=[],
            audio=audio if self.with_audio else None,
            words=[Word(text, 0.25, 0.75)] if self.with_audio else [],
            warnings=[],
            finish_reason="length" if text in workspace.cut else "stop",
            seed=self.seed,
            voice=self.voice,
            prompt_tokens=0,
        )
