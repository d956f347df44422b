"""Qwen3-TTS's two engines and their processors, driven in this process."""

from concurrent.futures import wait

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.engines import Context
from omni_serve.engines.chunking import Chunking
from omni_serve.models.qwen3_tts.talker import Qwen3TTSTalker
from omni_serve.models.qwen3_tts.vocoder import Qwen3TTSVocoder
from omni_serve.payload import Chunk
from omni_serve.types.request import SAMPLE_RATE, Request
from stage_processors.qwen3_tts import Qwen3TTSProcessorArgs, talker2vocoder, thinker2talker
from tests.models.driving import build, drive


def recording(seed, seconds=1.5):
    """A gliding buzz in noise, as `Voice.recording`."""
    random, time = np.random.default_rng(seed), np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = random.uniform(90, 400) * (time + 0.02 * np.sin(9 * time))
    samples = (pitch % 1 - 0.5) * (0.5 + 0.3 * np.sin(7 * time)) + random.normal(0, 0.02, len(time))
    return samples.astype("<f4").tobytes()


def processed(processor, payloads, args, finish_reason="stop"):
    context = Context(Request(id=""), args, "und")
    chunks = [
        *(Chunk(payload, False, None) for payload in payloads),
        Chunk({}, True, finish_reason),
    ]
    return [made for chunk in chunks for made in processor(chunk, context)]


def parts(*pieces, **args):
    return processed(
        thinker2talker, [{"text": piece} for piece in pieces], Qwen3TTSProcessorArgs(**args)
    )


class Engines:
    def __init__(self, folder, temperature=0.0, dtype="float32", **engine_args):
        sampling = Sampling(temperature=temperature, repetition_penalty=1.05, max_tokens=2048)
        self.talker = build(
            Qwen3TTSTalker, folder, sampling=sampling, dtype=dtype, engine_args=engine_args
        )
        graphs = {"graphs": engine_args.get("graphs", "auto")}
        self.vocoder = build(Qwen3TTSVocoder, folder, engine_args=graphs)

    def talk(self, inputs, voices, **options):
        """An input is a text, or payloads. `drive` does not wait, so recordings are heard first."""
        if recordings := self.talker.recordings:
            for voice in (voice for voice in voices if voice and voice.recording):
                features = recordings.acquire(voice, True)
                wait(features.futures)
                recordings.release(features)
        inputs = [parts(given) if isinstance(given, str) else given for given in inputs]
        return drive(self.talker, inputs, voice_value=list(voices), **options)

    def voice(self, runs, **options):
        inputs = [processed(talker2vocoder, r.chunks, Chunking(), r.finish_reason) for r in runs]
        return drive(self.vocoder, inputs, **options)


def codes(run):
    assert run.error is None
    return np.array(run.joined("codes"))


def audio(run):
    return np.concatenate([chunk["audio"] for chunk in run.chunks])
