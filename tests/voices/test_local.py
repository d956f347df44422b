"""Voices in Python, in `run` and in the YAML, on a pipeline with a branch for each kind."""

import asyncio
import json
import threading

import pytest
import soundfile
import yaml

from omni_serve import AsyncOmni, Omni
from omni_serve.cli import main
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.voices import loader
from omni_serve.voices.store import VoiceMetadata, VoiceStore
from tests.voices.recordings import CLONING, pitch, tone


def write_branches(folder, **keys):
    reads = {"from": "thinker", "processor": "tests.engines_for_tests:split_words"}
    stages = {
        name: {"engine": f"tests.server.engines:{name.title()}", "input": reads, "output": "audio"}
        for name in ("whistler", "designer")
    }
    file = {"extends": CLONING, "stages": stages, "voice": "high", **keys}
    (path := folder / "branches.yaml").write_text(yaml.safe_dump(file))
    return path


def test_each_kind_of_voice_finds_its_branch(tmp_path, caplog, monkeypatch):
    (tmp_path / "me.wav").write_bytes(tone(330))
    config = write_branches(tmp_path, voices={"boss": "./me.wav"})
    described = VoiceMetadata(name="Deep", kind="description", created_at=1, prompt="Deep.")
    VoiceStore(tmp_path / "voices").put(described, None, max_voices=9)
    decode, threads, go_on = loader.decode_reference, [], threading.Event()

    def slow_decode(*args):
        threads.append(threading.current_thread())
        assert go_on.wait(60)
        return decode(*args)

    async def check():
        async with AsyncOmni(config, voices_dir=tmp_path / "voices") as omni:

            async def say(voice):
                result = await omni.stream("Hi", verbatim=True, voice=voice).result()
                return pitch(result.audio), *map(json.loads, result.warnings)

            assert omni.voices == ["boss", "high", "low", "Deep"]
            assert await say(None) == (440,)
            for voice in ("boss", tmp_path / "me.wav", {"ref_audio": tmp_path / "me.wav"}):
                assert await say(voice) == (330, {"transcript": "file 1"})
            assert (await say({"instructions": "Hoarse."}))[1] == {"description": "Hoarse."}
            styled = await say({"name": "deep", "instructions": "Sad."})
            assert styled[1] == {"description": "Deep. Sad."}
            for voice, cause in [
                ({"name": "low", "instructions": "Sad."}, "takes no description"),
                ({"transcript": "Hi"}, "only the keys"),
                (tmp_path / "absent.wav", "cannot read"),
            ]:
                with pytest.raises(InvalidRequest, match=cause):
                    await say(voice)

            # While a recording is decoded, others are served, and one who leaves harms no one.
            monkeypatch.setattr(loader, "decode_reference", slow_decode)
            voice = {"ref_audio": tone(500)}
            leaving = omni.stream("Hi", verbatim=True, voice=voice)
            waiting = asyncio.gather(*(say(voice) for _ in range(3)))
            assert await say("low") == (220,)
            leaving.cancel()
            go_on.set()
            assert await waiting == [(500, {"transcript": "file 2"})] * 3
            assert len(threads) <= 2 and threading.current_thread() not in threads

    asyncio.run(check())
    assert "not warmed up" not in caplog.text


def test_the_yamls_recording_is_checked_at_the_start(tmp_path):
    (tmp_path / "me.wav").write_bytes(tone(level=0))
    with pytest.raises(ConfigError, match=r"voice: .*me.wav: the recording is silent"):
        Omni(CLONING, overrides={"voice": str(tmp_path / "me.wav")})


def test_run_clones_and_resumes_by_the_recordings_content(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me.wav").write_bytes(tone(330))
    (tmp_path / "you.mp3").write_bytes(tone(550, format="mp3"))
    lines = [{"prompt": "one"}, {"prompt": "two", "voice": {"ref_audio": "you.mp3"}}]
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ["run", "--config", CLONING, "--verbatim", "--txt-prompts", "lines.jsonl"]
    command += ["--ref-text", "Hello.", "--language", "German", "--resume", "--voice"]

    def pitches():
        assert main([*command, "./me.wav"]) == 0
        return [pitch(soundfile.read(f"output_audio/output_{n}.wav")[0]) for n in range(2)]

    assert pitches() == [330, 550]
    manifest = (tmp_path / "output_audio/manifest.jsonl").read_text().splitlines()
    assert [(r["voice"], json.loads(*r["warnings"])) for r in map(json.loads, manifest)] == [
        ("./me.wav", {"transcript": "Hello.", "language": "German"}),
        ("you.mp3", {"transcript": "file 1", "language": "German"}),
    ]
    (tmp_path / "me.wav").write_bytes(tone(360))
    assert pitches() == [360, 550] and "1 done, 1 kept" in capsys.readouterr().out
