"""Declared tasks, and pipelines in which the voice picks one of several ways to audio."""

import asyncio
import base64
import contextlib
import json
import os
import signal
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import yaml
from websockets.sync.client import connect

from omni_serve import AsyncOmni, Omni
from omni_serve.cli import main
from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest, Overloaded
from omni_serve.payload import per_request
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Routes
from omni_serve.runtime.cores import SlackTable
from omni_serve.runtime.stage.process import device_of
from omni_serve.voices.registry import VoiceRegistry
from tests.engines_for_tests import Beeper, Talker, beeps, write_pipeline
from tests.runtime.simulation import Simulation
from tests.server.live import eventually, serving

HERE = "tests.runtime.test_branches"


class High(Talker):
    abilities = Abilities(voices=("ann", "both"))


class Low(Talker):
    """It knows its voices only once it has loaded."""

    def __init__(self, setup):
        super().__init__(setup)
        assert setup.voice in (None, "bob", "both")
        self.abilities = Abilities(voices=("bob", "both"))


class Inverted(Beeper):
    def fields(self, words):
        return super().fields(words) | {"audio": [-beeps(word) for word in words]}


class Timed(Inverted):
    outputs = Inverted.outputs | {"words": per_request()}

    def fields(self, words):
        return super().fields(words) | {"words": [[[word, 0, 0.1]] for word in words]}


class Placed(Beeper):
    def fields(self, words):
        return super().fields(words) | {"audio": [np.float32([self.setup.stage.devices])]}


def write_branches(folder):
    reads = {"from": "thinker", "processor": "tests.engines_for_tests:split_words"}
    stages = {
        "talker": {"engine": f"{HERE}:High"},
        "low": {"engine": f"{HERE}:Low", "input": reads},
        "bass": {"engine": f"{HERE}:Inverted", "input": {"from": "low"}, "output": "audio"},
    }
    file = {"extends": str(write_pipeline(folder)), "stages": stages, "voice": "ann"}
    (folder / "two.yaml").write_text(json.dumps(file | {"voices": {"deep": "bob"}}))
    return folder / "two.yaml"


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return write_branches(tmp_path_factory.mktemp("two"))


def test_the_voice_picks_the_branch_in_python(two):
    signs = {None: 1, "ann": 1, "Bob": -1, "deep": -1, "both": 1, "bass:both": -1, "low:": -1}
    with Omni(two) as omni:
        assert omni._omni.voices == ["deep", "ann", "bob", "both", "bass:both"]
        for verbatim in (False, True):
            prompts = [{"prompt": "a b", "voice": voice} for voice in signs]
            results = omni.generate(prompts, verbatim=verbatim)
            for result, sign in zip(results, signs.values(), strict=True):
                np.testing.assert_array_equal(result.audio, sign * beeps("a b"))
        for voice in ("carl", "low:ann"):
            with pytest.raises(InvalidRequest, match="unknown voice"):
                next(omni.generate("a", voice=voice))


async def stretches(omni):
    whole = await omni.stream("a b c d", voice="bob", speed=0.5).result()
    assert len(whole.audio) == 2 * len(beeps("a b c d")) and whole.text == "a b c d "
    assert [(word.start, word.end) for word in whole.words][-1] == pytest.approx((0.6, 0.8))
    own = await omni.stream({"prompt": "a b c d", "speed": 4}, speed=0.5).result()
    assert len(own.audio) == len(beeps("a"))

    stream, pieces = omni.stream("a b c d", voice="bob", verbatim=True, speed=0.5), []
    with contextlib.suppress(StopAsyncIteration):
        while True:  # each read is given up as soon as it has to wait
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    pieces.append((await anext(stream)).audio)
    np.testing.assert_array_equal(np.concatenate(pieces[1:]), whole.audio)

    for speed in (0.2, 4.1, float("nan"), "2", True):
        with pytest.raises(InvalidRequest, match=r"speed must be a number from 0\.25 to 4"):
            omni.stream("a", speed=speed)


def test_speed_stretches_the_audio_and_the_words_times(two):
    with Omni(two, overrides={"bass.engine": f"{HERE}:Timed"}) as omni:
        omni._wait(stretches(omni._omni))


def test_a_branch_that_dies_leaves_the_other_serving_on_every_route(two):
    with serving("--set", "supervision.max_restarts=0", config=str(two)) as server:

        def first_samples(voice):
            body = {"input": "a", "voice": voice, "response_format": "pcm"}
            speech = httpx.post(f"{server.url}/v1/audio/speech", json=body)
            body = {"messages": [{"role": "user", "content": "a"}], "modalities": ["audio"]}
            body["audio"] = {"voice": voice, "format": "pcm16"}
            chat = httpx.post(f"{server.url}/v1/chat/completions", json=body)
            assert chat.status_code == speech.status_code
            return np.frombuffer(speech.content[:2], "<i2")[0] if speech.is_success else speech

        assert first_samples("ann") > 0 > first_samples("bob")
        stages = httpx.get(f"{server.url}/health").json()["stages"]
        os.kill(stages[-1]["replicas"][0]["pid"], signal.SIGKILL)
        eventually(lambda: httpx.get(f"{server.url}/health").json()["status"] == "degraded")
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert first_samples("ann") > 0
        refusal = first_samples("bob")
        assert refusal.status_code == 503 and "bass" in refusal.text


def test_only_the_default_voices_branch_must_start(two, tmp_path, caplog, capsys):
    broken = ["--config", str(two), "--set", f"bass.engine_args.fail_to_start_if={two}"]
    lines = ['{"prompt": "a", "voice": "bob"}', '{"prompt": "b"}']
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    run = ["run", *broken, "--txt-prompts", str(tmp_path / "p.jsonl"), "--overwrite"]
    run += ["--output-wav", str(tmp_path / "out")]
    assert main(run) == 1
    bad, good = map(json.loads, (tmp_path / "out/manifest.jsonl").read_text().splitlines())
    assert "the weights are gone" in bad["error"] and good["wav"] and good["voice"] == "ann"
    assert "The other branches serve without it" in caplog.text
    with pytest.raises(Exception, match="the weights are gone"):
        Omni(two, overrides={"vocoder.engine_args.fail_to_start_if": str(two)})
    with pytest.raises(ConfigError, match="no branch has 'carl'"):
        Omni(two, overrides={"voice": "carl"})


def test_run_loads_only_the_branch_that_it_needs_and_no_other_counts(two, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("a b")
    run = ["run", "--config", str(two), "--txt-prompts", str(tmp_path / "p.txt"), "--verbatim"]
    run += ["--output-wav", str(tmp_path / "out"), "--voice", "low:bob", "--resume"]
    assert main(run) == 0
    assert "Starting low, bass\n" in capsys.readouterr().err
    assert main([*run, "--set", "vocoder.engine_args.delay=0.1"]) == 0
    assert "0 done, 1 kept" in capsys.readouterr().out


def test_captions_need_word_timings_only_of_the_branch_that_speaks(two, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("a b")
    run = ["run", "--config", str(two), "--txt-prompts", str(tmp_path / "p.txt"), "--verbatim"]
    run += ["--output-wav", str(tmp_path / "out"), "--set", f"bass.engine={HERE}:Timed"]
    assert main([*run, "--captions", "srt", "--voice", "ann"]) != 0
    assert "Beeper gives no word timings" in capsys.readouterr().err
    assert main([*run, "--captions", "srt", "--voice", "low:bob"]) == 0
    assert "a b" in (tmp_path / "out/output_0.srt").read_text()


def test_a_full_branch_takes_no_place_from_another(two):
    simulation = Simulation(two, {"limits.max_wait_seconds": 0})
    high, low = simulation.routes.branches
    with pytest.raises(Overloaded):
        for _ in range(500):
            simulation.submit("a b", branch=low)
    assert simulation.submit("a b", branch=high).state.started_at is not None


def test_a_thinker_that_returns_no_text_still_answers(words):
    async def scenario():
        async with AsyncOmni(words, overrides={"thinker.output": None}) as omni:
            for verbatim in (False, True):
                result = await omni.stream("a b", verbatim=verbatim).result()
                np.testing.assert_array_equal(result.audio, beeps("a b"))
            return omni.metrics().decode()

    assert 'omni_stage_batch_size_sum{stage="thinker"} 2.0' in asyncio.run(scenario())


def test_a_thinker_that_returns_no_text_is_heard_in_realtime(words):
    said = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a b"}]}
    with (
        serving("--set", "thinker.output=null", config=str(words)) as server,
        connect(f"ws://127.0.0.1:{server.port}/v1/realtime") as socket,
    ):
        for turns in ("a b", "a b a b"):  # with no reply between them, the user's are joined
            socket.send(json.dumps({"type": "conversation.item.create", "item": said}))
            socket.send(json.dumps({"type": "response.create"}))
            pcm = b""
            while (event := json.loads(socket.recv(30)))["type"] != "response.done":
                if event["type"] == "response.output_audio.delta":
                    pcm += base64.b64decode(event["delta"])
            assert event["response"]["status"] == "completed"
            np.testing.assert_allclose(np.frombuffer(pcm, "<i2") / 2**15, beeps(turns), atol=1e-3)


def test_a_branch_that_tasks_leaves_out_says_so(two):
    omni = Omni(two, overrides={"tasks.speak": "talker"})
    with omni, pytest.raises(InvalidRequest, match=r"tasks\.speak names no stage of .* bass"):
        next(omni.generate("a", voice="bob", verbatim=True))


def test_a_pipeline_built_in_python_gets_its_tasks_too(words):
    with Omni(Pipeline.model_validate(yaml.safe_load(words.read_text()))) as omni:
        assert [result.text for result in omni.generate("a b")] == ["a b "]


NO_THINKER = {"thinker": None, "talker.input.from": None}


@pytest.mark.parametrize(
    ("config", "overrides", "tasks"),
    [
        ("default", {}, (None, "thinker", ["talker"])),
        ("default", {"thinker.output": None}, (None, "thinker", ["talker"])),
        ("remote", {"thinker.output": None}, (None, "thinker", ["talker"])),
        ("default", NO_THINKER, (None, None, ["talker"])),
        ("voice", NO_THINKER, ("listener", None, ["talker"])),
        ("default", {"talker": None, "vocoder": None}, (None, "thinker", [])),
        ("qwen3-omni", {"thinker.output": None}, (None, "thinker", ["thinker"])),
        ("full", {"tasks": None}, ("listener", "thinker", ["piper_talker", "kokoro_talker"])),
        (
            "default",
            {"talker.input.from": None, "tasks.speak": "talker"},
            (None, "thinker", ["talker"]),
        ),
    ],
)
def test_tasks_that_are_left_out_follow_from_the_graph(config, overrides, tasks):
    found = load_pipeline(config, overrides=overrides).tasks
    assert (found.transcribe, found.chat, found.speak) == tasks


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"tasks.chat": "thinkr"}, "Did you mean 'thinker'"),
        ({"tasks.chat": "piper_talker"}, "not a prompt"),
        ({"tasks.chat": "listener"}, "not a prompt"),
        ({"tasks.transcribe": "thinker"}, "no `output: transcript`"),
        ({"tasks.speak": ["piper_vocoder"]}, "does not take plain text"),
        ({"tasks.speak": ["thinker"]}, "does not take plain text"),
        ({"thinker.replica_devices": [0, 1], "thinker.replicas": 3}, "2 replicas' devices, not 3"),
        ({"thinker.replica_devices": [0], "thinker.devices": "cpu"}, "Set one of them to null"),
        ({"thinker.replica_devices": [0], "launcher": "ray"}, "resources"),
        ({"thinker.replica_devices": ["gpu"]}, "GPU numbers"),
    ],
)
def test_what_cannot_work_is_refused(overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        load_pipeline("full", overrides=overrides)


@pytest.mark.parametrize(
    ("voice", "stage", "name"),
    [
        (None, "piper_vocoder", "en_US-ljspeech-medium"),
        ("echo", "piper_vocoder", "en_US-john-medium"),
        ("/voices/mine.onnx#2", "piper_vocoder", "/voices/mine.onnx#2"),
        ("natural", "kokoro_vocoder", "af_heart"),
        ("af_bella(2)+af_sky", "kokoro_vocoder", "af_bella(2)+af_sky"),
    ],
)
def test_the_full_pipeline_knows_a_voices_branch_before_it_loads(voice, stage, name):
    pipeline = load_pipeline("full")
    branch, found = VoiceRegistry(pipeline, Routes(pipeline).branches).locate(voice)
    assert (branch.name, found) == (stage, name)


def test_check_draws_the_branches(two, capsys):
    assert main(["check", "--config", str(two)]) == 0
    shown = capsys.readouterr().out
    assert "branch thinker -> talker -> vocoder (the default)\n#     voices: ann, both\n" in shown
    assert "(text) or thinker -> low" in shown and "branch thinker -> low -> bass" in shown
    assert yaml.safe_load(shown)["tasks"] == {"chat": "thinker", "speak": ["talker", "low"]}


def test_each_replica_has_its_own_device(words):
    overrides = {"vocoder.engine": f"{HERE}:Placed", "vocoder.replica_devices": [3, 5]}
    with Omni(words, overrides=overrides | {"vocoder.max_batch_size": 1}) as omni:
        results = omni.generate(["a " * 50] * 2)
        assert {float(result.audio[0]) for result in results} == {3, 5}


def test_stages_contend_only_for_what_they_share():
    with SlackTable.create_file(4) as file:
        table = SlackTable(file.fileno(), 1)
        assert table.claim(0, 0.1) == 1 and table.claim(1, 1.0) == 0
        assert table.claim(1, 4.0, "cuda:0") == table.claim(2, 1.0, "cuda:0") == 1
        assert table.claim(3, 0.0, "cuda:1") == table.claim(1, 4.0, "cuda:0") == 1
        assert table.claim(0, 5.0) == 1, "an underrun on a GPU holds no core"
        assert table.claim(2, 0.0, "cuda:0") == 1 and table.claim(1, 4.0, "cuda:0") == 0


@pytest.mark.parametrize(
    ("says", "devices", "visible", "device"),
    [
        (None, "auto", "", "cpu"),
        (None, "1,2", "", "cuda:1"),
        (None, "cuda:1", "4, 6", "cuda:6"),
        ("cuda", "auto", "", "cuda:0"),
        ("cpu", "0", "", "cpu"),
        (None, "mps", "", "mps"),
    ],
)
def test_a_gpu_has_one_name_in_every_process(says, devices, visible, device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_of(SimpleNamespace(device=says), devices) == device
