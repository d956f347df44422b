"""The shipped pipeline's processes, in the default precision."""

import asyncio
import io
import os
import signal

import numpy as np
import pytest
import soundfile

from omni_serve import AsyncOmni
from omni_serve.errors import InvalidRequest
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.request import VoiceRequest
from scripts.tiny_pocket_tts import hum
from tests.models.pocket_tts.speaking import relative_error, talker_of, variant

FIRST = "The first sentence is here. "
REST = "Another follows it. And it costs $5."


def wav(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, SAMPLE_RATE, format="WAV")
    return file.getvalue()


async def written(*pieces):
    for piece in pieces:
        yield piece


def test_it_speaks_clones_pauses_and_outlives_a_crash(model_of, tmp_path):
    path, _ = model_of()
    (tmp_path / "me.wav").write_bytes(wav(hum(3, 1.5)))

    async def main():
        async with AsyncOmni("pocket-tts", str(path), voices_dir=tmp_path) as omni:

            async def read(text, **options):
                return await omni.stream(text, verbatim=True, seed=1, **options).result()

            marius = await read(REST, voice="marius")
            assert "five dollars" in marius.spoken_text
            assert np.array_equal(marius.audio, (await read(REST, voice="echo")).audio)
            stored = (await read(REST, voice="me")).audio
            given = (await read(REST, voice={"ref_audio": wav(hum(3, 1.5))})).audio
            assert np.array_equal(stored, given) and not np.array_equal(stored, marius.audio)

            one = (await read("One.")).audio
            paused = (await read("One. [pause:1s] Two.")).audio
            assert len(paused) == 2 * len(one) + SAMPLE_RATE
            assert not paused[len(one) : len(one) + SAMPLE_RATE].any()

            cut = await read("One.", talker_sampling={"max_tokens": 2})
            assert (cut.finish_reason, len(cut.audio)) == ("length", 2 * 1920)
            assert cut.warnings == ["the speech was cut at the model's token limit"]

            whole = (await read(written(*FIRST, REST), voice="me")).audio
            speaking = asyncio.Event()

            async def crashing():
                yield FIRST + REST[:10]
                await speaking.wait()
                for stage in omni.health()["stages"]:
                    os.kill(stage["replicas"][0]["pid"], signal.SIGKILL)
                yield REST[10:]

            heard = []
            async with omni.stream(crashing(), verbatim=True, voice="me", seed=1) as stream:
                async for delta in stream:
                    if delta.audio is not None:
                        heard.append(delta.audio)
                        speaking.set()
            assert relative_error(np.concatenate(heard), whole) < 0.01

    asyncio.run(main())


def test_without_the_gated_weights_a_recording_is_refused_with_the_way_to_get_them(
    model_of, tmp_path
):
    path, _ = model_of()
    open_only = variant(
        path,
        tmp_path,
        weights_path="gated.safetensors",
        weights_path_without_voice_cloning=str(path.parent / "model.safetensors"),
    )
    talker = talker_of(open_only, engine_args={"voices": str(path.parent / "embeddings")})
    registry = AsyncOmni("pocket-tts", str(open_only)).voice_registry
    registry.loaded = {"talker": talker.abilities}
    assert registry.validate(VoiceRequest(name="echo")).name == "marius"
    with pytest.raises(InvalidRequest, match="Accept the terms at https://huggingface"):
        registry.validate(VoiceRequest(ref_audio=wav(hum(3, 1.5))))


def test_a_folder_of_results_does_not_capture_the_models_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "german").mkdir()
    (tmp_path / "german/manifest.jsonl").touch()
    assert load_pipeline("pocket-tts", model="german").stages["vocoder"].model == "german"
