"""Where a request enters a pipeline that has an ASR stage, and how that stage's work ranks."""

import asyncio
import json
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from omni_serve import AsyncOmni, Omni
from omni_serve.cli import main
from omni_serve.errors import ConfigError, Unavailable
from omni_serve.payload import codec
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Routes
from omni_serve.runtime import scheduler
from omni_serve.types.request import Request
from tests.engines_for_tests import write_pipeline
from tests.runtime.simulation import RecordingClient, Simulation
from tests.server.live import eventually

ASR_STAGE = {"engine": "whisper", "output": "transcript"}


def with_asr(folder):
    listener = {"engine": "tests.engines_for_tests:Reader", "output": "transcript"}
    stages = {"listener": listener, "thinker": {"input": {"from": "listener"}}}
    base, path = write_pipeline(folder), folder / "listening.yaml"
    path.write_text(json.dumps({"extends": str(base), "stages": stages}))
    return path


@pytest.mark.parametrize("config", ["default", "remote", "vllm", "kokoro"])
def test_any_thinker_can_follow_asr_and_gets_the_prompt_alone(config):
    overrides = {"stages.listener": ASR_STAGE, "thinker.input.from": "listener"}
    routes = Routes(load_pipeline(config, overrides=overrides))
    listener, thinker = routes.route(["transcript", "text"])
    assert (listener.stage, thinker.source) == ("listener", "listener")
    assert {
        "messages",
        "tools",
        "json_schema",
    } <= thinker.input_fields and "segments" not in thinker.input_fields
    assert [hop.source for hop in routes.route(["text"], routes.tasks.chat)] == [None]
    assert [hop.stage for hop in routes.route(["transcript"])] == ["listener"]
    assert routes.tasks.speak == ["talker"]


def test_an_asr_stage_that_feeds_nothing_leaves_the_audio_to_a_model_that_hears():
    routes = Routes(load_pipeline("qwen3-omni", overrides={"stages.listener": ASR_STAGE}))
    assert routes.tasks.chat == "thinker" and not routes.transcribes_prompts


def test_the_model_flag_is_the_thinkers():
    stages = load_pipeline("voice", model="some/model").stages
    assert (stages["listener"].model, stages["thinker"].model) == (
        "openai/whisper-base",
        "some/model",
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"thinker.input": None, "listener.input.from": "thinker"}, "hears the request"),
        ({"talker.input.from": "listener"}, "which the stage listener does not declare"),
        ({"listener.sampling.temperature": 0.5}, "does not use it"),
    ],
)
def test_an_asr_stage_in_the_wrong_place_is_refused(overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        load_pipeline("voice", overrides=overrides)


def test_an_utterance_goes_before_an_upload_that_came_first(tmp_path):
    simulation = Simulation(with_asr(tmp_path))
    replica = simulation.replicas[0]

    def upload(id):
        route, file = simulation.routes.route(["transcript"]), codec.encode({"file": b"a b c"})
        simulation.router.submit(Request(id=id), route, [file], RecordingClient(simulation, ""))

    upload("long")
    replica.work()
    upload("new")
    ranked = [(replica.worker._requests[c.key].id, c.slack) for c in replica.schedule()]
    assert ranked == [("new", scheduler.FIRST_AUDIO_SLACK), ("long", scheduler.WELL_AHEAD_SLACK)]


def test_an_upload_adds_nothing_to_the_cost_of_a_stream(tmp_path):
    simulation = Simulation(with_asr(tmp_path))
    replica, file = simulation.replicas[0], codec.encode({"file": b"a b c"})
    route, client = simulation.routes.route(["transcript"]), RecordingClient(simulation, "")
    state = simulation.router.submit(Request(id="long"), route, [file], client)
    costs = []
    for _ in range(2):
        replica.work()
        replica.report()
        costs.append(state.subrequests[0].cpu_seconds)
    assert state.subrequests[0].num_sent == 2 and costs[1] == costs[0] > 0


def test_text_is_answered_when_asr_is_gone_for_good(tmp_path):
    async def scenario():
        overrides = {"supervision.max_restarts": 0}
        async with AsyncOmni(with_asr(tmp_path), overrides=overrides) as omni:
            assert "audio" in omni.prompts and (await omni.transcribe(b"a b")).text == "a b"
            assert (await omni.transcribe(b"a mumble b")).warnings == ["a word is unclear"]
            os.kill(omni.health()["stages"][0]["replicas"][0]["pid"], signal.SIGKILL)
            while omni.health()["status"] != "failed":
                await asyncio.sleep(0.02)
            assert (await omni.stream("still here").result()).text == "still here "
            with pytest.raises(Unavailable, match="listener"):
                await omni.transcribe(b"a b")

    asyncio.run(scenario())


def test_a_blocking_transcription_waits_for_room_and_stops_at_ctrl_c(tmp_path, monkeypatch):
    with Omni(with_asr(tmp_path), overrides={"limits.max_requests": 1}) as omni:
        with ThreadPoolExecutor() as pool:
            heard = pool.map(omni.transcribe, [b"a " * 50, b"b", b"c"])
            assert [each.text for each in heard] == [" ".join("a" * 50), "b", "c"]

        def interrupt(future):
            monkeypatch.undo()
            eventually(lambda: b"omni_requests_in_flight 1" in omni._omni.metrics())
            raise KeyboardInterrupt

        monkeypatch.setattr(Future, "result", interrupt)
        with pytest.raises(KeyboardInterrupt):
            omni.transcribe(b"word " * 100_000)
        eventually(lambda: b'outcome="cancelled"} 1' in omni._omni.metrics())


def test_run_answers_the_audio_and_starts_asr_only_for_audio(tmp_path, capsys):
    (question := tmp_path / "question").write_text("why so")
    flags = ["run", "--config", str(with_asr(tmp_path)), "--output-dir", str(tmp_path / "out")]
    assert main([*flags, "--audio-path", str(question)]) == 0
    record = json.loads((tmp_path / "out/manifest.jsonl").read_text())
    assert (record["transcript"], record["text"]) == ("why so", "why so ")
    assert (tmp_path / "out/00000.txt").read_text().startswith("Prompt:\nwhy so\nvllm")
    assert "Starting listener, thinker" in capsys.readouterr().err
    assert main([*flags, "--overwrite", "--txt-prompts", str(question)]) == 0
    assert "Starting thinker" in capsys.readouterr().err
