"""How far Kokoro's audio is from that of its original graph, beside what Opus does to it."""

import io
import json
from collections.abc import Generator
from pathlib import Path

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omni_serve.audio.decode import decode_audio
from omni_serve.audio.level import apply_gain
from omni_serve.engines import Setup, Task
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.kokoro.engine import FRAME_SAMPLES, SAMPLE_RATE
from omni_serve.models.kokoro.phonemes import KokoroPhonemizer
from omni_serve.models.kokoro.talker import KokoroTalker
from omni_serve.models.kokoro.vocoder import KokoroVocoder
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.request import Request
from scripts.bench.support.report import Report, cores

VOICES = ("af_heart", "am_michael", "bf_emma", "af_bella", "bm_george", "af_sky")


def sentences(count: int) -> list[str]:
    """Plain prose, long enough that a live stream gets it in chunks."""
    lines = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    prose = [line for line in lines if len(line) > 55 and not set(line) & set("0123456789*#")]
    return prose[:count]


def log_mel_distance(audio: np.ndarray, reference: np.ndarray) -> float:
    """The mean difference in dB, in 80 bands and windows of 43 ms, to 80 dB below the peak."""
    edges = np.geomspace(700, 700 + SAMPLE_RATE / 2, 82) - 700
    bins = np.fft.rfftfreq(1024, 1 / SAMPLE_RATE)
    bands = np.array([np.interp(bins, three, [0, 1, 0]) for three in sliding_window_view(edges, 3)])
    windows = sliding_window_view(np.stack([audio, reference]), 1024, axis=1)[:, ::256]
    power = np.abs(np.fft.rfft(windows * np.hanning(1024))) ** 2 @ bands.T
    heard, wanted = 10 * np.log10(np.maximum(power, power[1].max() * 1e-8))
    return float(np.abs(heard - wanted).mean())


def through_opus(audio: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    with av.open(file, "w", "ogg") as container:
        stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono", bit_rate=64_000)
        frame = av.AudioFrame.from_ndarray(audio[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return decode_audio(file.getvalue(), SAMPLE_RATE, 60)[: len(audio)]


def chunks(process: Generator[dict, None, dict]) -> list[dict]:
    made = []
    try:
        while True:
            made.append(next(process))
    except StopIteration as stop:
        return [chunk for chunk in [*made, stop.value] if chunk]


def run(voices: str | None, count: int, report: Report) -> None:
    stages = load_pipeline("kokoro", overrides={"talker.engine_args.voices": voices}).stages
    talker = KokoroTalker(Setup("talker", stages["talker"], cores()))
    vocoder = KokoroVocoder(Setup("vocoder", stages["vocoder"], cores()))
    original = open_session(str(hub.fetch(talker.model, "onnx/model.onnx")), cores())
    tokenizer = json.loads(hub.fetch(talker.model, "tokenizer.json").read_bytes())
    phonemizer = KokoroPhonemizer(tokenizer["model"]["vocab"])
    distances = []
    for n, text in enumerate(sentences(count)):
        voice = talker.load_voice(VOICES[n % len(VOICES)])
        (sentence,) = chunks(talker.process({"text": text}, Task(Request(id="a"), voice=voice)))
        frames = sentence["frames"]
        (sounds,) = phonemizer.sounds(text, [], voice.dialect)
        inputs = {"input_ids": [[0, *sounds.ids, 0]], "style": frames["style"], "speed": [1.0]}
        exact = apply_gain(original.run(None, inputs)[0][0], 1)
        exact = exact[frames["start"] * FRAME_SAMPLES : frames["end"] * FRAME_SAMPLES]
        heard = []
        for live in False, True:
            # A request that is under way keeps a sentence's opening silence, as `exact` does.
            task = Task(Request(id="a", live=live), state={"frames_sent": 1}, threads=cores())
            heard.append(np.hstack([c["audio"] for c in chunks(vocoder.process(sentence, task))]))
        distances.append([log_mel_distance(x, exact) for x in (*heard, through_opus(exact))])
    report.table("Log-mel distance from the original graph", "Mean (dB)", "Worst sentence (dB)")
    names = "Whole pieces", "In chunks", "64 kbit/s Opus"
    for name, each in zip(names, np.transpose(distances), strict=True):
        report.row(name, f"{each.mean():.3f}", f"{each.max():.3f}", distances=each.tolist())
