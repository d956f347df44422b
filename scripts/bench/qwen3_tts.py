"""Time the Qwen3-TTS pipeline against the qwen-tts package, on random weights of the 0.6B size.

It needs the environment that scripts/test_qwen_tts.sh makes. Both sides sample, with a preset and
the streaming-text prompt. The talker stops with its text, so the sentence makes about 100 frames,
as 20 words do. qwen-tts gives no audio before its end.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from omni_serve import AsyncOmni
from omni_serve.config.schema import Stage
from omni_serve.engines import Setup
from omni_serve.generation.codec.decoder import CodecStream
from omni_serve.generation.frames.backbone import Int8Backbone
from omni_serve.generation.frames.codes import CodecModel
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.torch.attention import GrowingKVCache, packed
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.models.qwen3_tts.speaker import SpeakerPrompt
from omni_serve.models.qwen3_tts.talker import Qwen3TTSTalker
from omni_serve.models.qwen3_tts.vocoder import Qwen3TTSVocoder
from omni_serve.types.request import SAMPLE_RATE
from scripts import tiny_qwen3_tts
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from scripts.bench.support.qwen_tts import PYTHON, qwen_tts
from scripts.bench.support.report import Report, cores

SENTENCE = (
    "The morning train left the little town at nine, and we sat by the window to watch fields "
    "drift past."
)
CROWDS = (1, 8)


def time_peer(folder: Path, text: str) -> dict[Any, float]:
    figures: dict[Any, float] = {}
    with qwen_tts() as call:
        for count, said in [(1, "Hi"), *((count, text) for count in CROWDS)]:
            requests = [{"text": said, "speaker": "ryan"}] * count
            found = call("speak", str(folder), requests, non_streaming_mode=False)
            figures[count] = sum(map(len, found["audio"])) / SAMPLE_RATE / found["seconds"]
            figures |= {"first": found["seconds"]} if count == 1 else {}
    return figures


async def time_pipeline(folder: Path, dtype: str, text: str) -> dict[Any, float]:
    settings = {"talker.dtype": dtype, "vocoder.dtype": dtype}
    settings |= {f"{stage}.devices": "cpu" for stage in ("talker", "vocoder")}
    figures: dict[Any, float] = {}
    async with AsyncOmni("qwen3-tts", str(folder), settings) as omni:

        async def seconds(said: str, seed: int) -> float:
            stream = omni.stream(said, voice="ryan", verbatim=True, seed=seed, priority="batch")
            audio = (await stream.result()).audio
            assert audio is not None
            return len(audio) / SAMPLE_RATE

        await seconds("Hi", 0)
        for count in CROWDS:
            start = time.perf_counter()
            made = await asyncio.gather(*(seconds(text, seed) for seed in range(count)))
            figures[count] = sum(made) / (time.perf_counter() - start)
        start = time.perf_counter()
        async with omni.stream(SENTENCE, voice="ryan", verbatim=True, seed=0) as stream:
            async for delta in stream:
                if delta.audio is not None:
                    figures["first"] = time.perf_counter() - start
                    break
    return figures


@torch.inference_mode()
def logits(
    folder: Path, dtype: Literal["float32", "bfloat16", "int8", "auto"], frames: int = 24
) -> list[torch.Tensor]:
    """The talker's and the predictor's, `[choices, codes]`, after a fixed run of text and codes."""
    stage = Stage(engine="qwen3-tts.talker", model=str(folder), devices="cpu", dtype=dtype)
    talker = Qwen3TTSTalker(Setup("talker", stage))
    model = talker.model
    assert isinstance(model, CodecModel) and model.predictor is not None
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(model.num_codes, (frames, len(model.tables)), generator=random)
    text = torch.randint(94, (frames - 1,), generator=random)
    utterance = Utterance(SpeakerPrompt(None), 0, 0, text=deque([1]), number=1)
    inputs = torch.cat([model.prompt(utterance).embeddings, model.embed(codes[:-1], text)])
    backbone = model.backbone
    if isinstance(backbone, Int8Backbone):
        cache = backbone.decoder.new_cache()
        states = backbone.hidden_states([DecoderInput(cache, inputs.numpy(), frames)])
    else:
        with packed([GrowingKVCache(len(inputs))], [len(inputs)]):
            states = backbone.hidden_states(inputs, torch.arange(len(inputs))[:, None])[-frames:]
    embeddings = [table(column) for table, column in zip(model.tables, codes.T, strict=True)]
    next_logits = model.predictor.begin_frame(frames)
    further = [next_logits(torch.stack([states, embeddings[0]], 1), 0)]
    for head in range(1, len(embeddings) - 1):
        further.append(next_logits(embeddings[head][:, None], head))
    return [model.head(states)[:, : model.num_codes], torch.cat(further)]


def samples(folder: Path, dtype: Literal["float32", "auto"], frames: int = 24) -> np.ndarray:
    """The vocoder's audio for a fixed run of codes."""
    stage = Stage(engine="qwen3-tts.vocoder", model=str(folder), devices="cpu", dtype=dtype)
    vocoder = Qwen3TTSVocoder(Setup("vocoder", stage, cores()))
    decoder = vocoder.decoder
    assert decoder.codebook_size is not None
    codes = np.random.default_rng(0).integers(
        0, decoder.codebook_size, (frames, decoder.frame_size)
    )
    return vocoder.runner.decode([CodecStream()], [codes])[0]


def report_speed(folder: Path, text: str, report: Report) -> None:
    ours = asyncio.run(time_pipeline(folder, "auto", text))
    report.table("The default pipeline", "omni-serve")
    report.row("Real-time factor", f"{1 / ours[1]:.2f}", ours=1 / ours[1])
    for key, figure in ours.items():
        report.row(_title(key), f"{figure:.3f}", ours=figure)


def report_speed_beside_peer(folder: Path, text: str, report: Report) -> None:
    theirs = time_peer(folder, text)
    report.table("", "qwen-tts, float32", "omni-serve", "Times better")
    # In float32 a frame costs the most, and a quarter of the text shows the rate as well.
    for dtype, said in [("auto", text), ("float32", text[: len(text) // 4])]:
        ours = asyncio.run(time_pipeline(folder, dtype, said))
        for key, peer in theirs.items():
            times = ours[key] / peer
            if key == "first":
                times = 1 / times
            cells = f"{peer:.3f}", f"{ours[key]:.3f}", f"{times:.1f}"
            report.row(f"{dtype}: {_title(key)}", *cells, ours=ours[key], peer=peer)
        report.row(f"{dtype}: real-time factor", f"{1 / theirs[1]:.2f}", f"{1 / ours[1]:.2f}", "")


def _title(key: int | str) -> str:
    if key == "first":
        return "first audio, s"
    return f"{key} at once, s of audio per s"


def report_quality(folder: Path, report: Report) -> None:
    report.table("int8's logits", "Error, as a share of their spread", "Same likeliest code")
    pairs = logits(folder, "float32"), logits(folder, "auto")
    for part, exact, rough in zip(("Talker", "Code predictor"), *pairs, strict=True):
        error = float((rough - exact).std() / exact.std())
        same = float((rough.argmax(1) == exact.argmax(1)).float().mean())
        report.row(part, f"{error:.1%}", f"{same:.0%} of {len(exact)}", error=error, same=same)

    report.table("Log-mel distance from the float32 vocoder", "dB")
    exact = samples(folder, "float32")
    heard = {"The default": samples(folder, "auto"), "64 kbit/s Opus": through_opus(exact)}
    for name, audio in heard.items():
        distance = log_mel_distance(audio, exact)
        report.row(name, f"{distance:.3f}", distance=distance)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--frames", type=int, default=100, choices=range(8, 101), metavar="N")
    parser.add_argument(
        "--no-peer", action="store_true", help="time only the default pipeline, which is quick"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the weights there, for the next run"
    )


def run(args: argparse.Namespace, report: Report) -> str | None:
    if not args.no_peer and not PYTHON.exists():
        return f"There is no {PYTHON}. Run scripts/test_qwen_tts.sh, or set QWEN_TTS_PYTHON."
    text = SENTENCE[: args.frames]
    size = "tiny" if args.tiny else "0.6B"
    with tempfile.TemporaryDirectory() as temporary:
        home = (args.keep or Path(temporary)).resolve()
        os.environ["XDG_CACHE_HOME"] = str(home)  # The quantised weights go when the weights do.
        folder = home / size
        if not folder.exists():
            tiny_qwen3_tts.write(folder, "custom_voice", size, False)
        if args.no_peer:
            report_speed(folder, text, report)
        else:
            report_speed_beside_peer(folder, text, report)
        report_quality(folder, report)
    return None
