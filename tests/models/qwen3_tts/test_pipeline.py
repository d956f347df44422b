"""The shipped pipeline's processes, behind a thinker and beside another way to speak."""

import asyncio
import os
import re
import signal
from pathlib import Path

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.pipeline.loader import load_pipeline

DOCS = Path(__file__).parents[3] / "docs"
TEXT = "The first sentence is here. " + "Another follows it. " * 14


def documented(tmp_path):
    """Yield the manual's pipelines with Qwen3-TTS: behind a thinker, and then beside Piper."""
    pages = (DOCS / "voices.md").read_text() + (DOCS / "configuration.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", pages, re.S)
    for number, text in enumerate(block for block in blocks if "qwen3-tts" in block):
        (path := tmp_path / f"{number}.yaml").write_text(text)
        yield path


def test_the_documented_cascades_fit_together(tmp_path):
    alone, beside = (load_pipeline(path) for path in documented(tmp_path))
    assert (alone.tasks.chat, alone.tasks.speak) == ("thinker", ["talker"])
    assert (beside.tasks.chat, sorted(beside.tasks.speak)) == ("thinker", ["qwen_talker", "talker"])


def test_it_speaks_for_a_writer_or_a_thinker_and_outlives_a_crash(folder_of, tmp_path):
    settings = {"talker.model": str(folder_of("custom_voice"))}
    settings |= {f"{stage}.dtype": "float32" for stage in ("talker", "vocoder")}
    settings |= {"thinker.engine": "tests.engines_for_tests:Writer", "thinker.model": None}

    async def main():
        async with AsyncOmni(next(documented(tmp_path)), overrides=settings) as omni:
            whole = (await omni.stream(TEXT, verbatim=True, seed=1).result()).audio
            speaking, heard = asyncio.Event(), []

            async def pieces():
                yield TEXT[:33]
                await speaking.wait()
                for stage in omni.health()["stages"][1:]:
                    os.kill(stage["replicas"][0]["pid"], signal.SIGKILL)
                yield TEXT[33:]

            async with omni.stream(pieces(), verbatim=True, seed=1) as stream:
                async for delta in stream:
                    if delta.audio is not None:
                        heard.append(delta.audio)
                        speaking.set()
            assert whole.std() > 0.05
            np.testing.assert_allclose(np.concatenate(heard), whole, 0, 1e-4)

            reply = await omni.stream("Say this. And that.", voice="Ryan", seed=2).result()
            read = await omni.stream(reply.text, verbatim=True, voice="ryan", seed=2).result()
            np.testing.assert_allclose(reply.audio, read.audio, 0, 1e-4)
            first = (await omni.stream("Say this.", verbatim=True, seed=2).result()).audio
            paused = await omni.stream("Say this. [pause:2s] So.", verbatim=True, seed=2).result()
            spoken, pause, rest = np.split(paused.audio, [len(first), len(first) + 48_000])
            np.testing.assert_allclose(spoken, first, 0, 1e-4)
            assert not pause.any() and rest[:100].any() and not paused.warnings
            assert (await omni.stream("...", verbatim=True).result()).finish_reason == "stop"

    asyncio.run(main())
