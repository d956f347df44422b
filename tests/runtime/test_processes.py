"""The runtime with real processes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from omni_serve import AsyncOmni, Omni
from omni_serve.errors import ConfigError, InvalidRequest, StageError, Unavailable
from tests.engines_for_tests import beeps

LONG = " ".join(f"w{n}" for n in range(60))
SLOW = {f"{stage}.engine_args.delay": 0.01 for stage in ("thinker", "talker", "vocoder")}


def replica(omni, stage):
    return next(s for s in omni.health()["stages"] if s["name"] == stage)["replicas"][0]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def running(words, overrides, scenario, **options):
    async def main():
        async with AsyncOmni(words, overrides=overrides, **options) as omni:
            await scenario(omni)

    asyncio.run(main())


def test_a_stream_survives_the_death_of_each_stage_and_health_tells(words):
    async def scenario(omni):
        victims, deltas = ["thinker", "talker", "vocoder"], []
        async for delta in omni.stream(LONG):
            deltas.append(delta)
            if victims and len(deltas) % 10 == 0:
                stage = victims.pop(0)
                os.kill(replica(omni, stage)["pid"], signal.SIGKILL)
                await until(lambda: omni.health()["status"] != "ok")
                await until(lambda: omni.health()["status"] == "ok")
                assert replica(omni, stage)["restarts"] == 1
        assert not victims
        assert "".join(delta.text for delta in deltas) == LONG + " "
        audio = np.concatenate([d.audio for d in deltas if d.audio is not None])
        np.testing.assert_array_equal(audio, beeps(LONG))
        assert b'omni_stage_restarts{stage="talker"} 1.0' in omni.metrics()

    running(words, SLOW, scenario)


@pytest.mark.parametrize(
    ("order", "rules", "cause"),
    [
        ("crash", {}, "exited with status 13"),
        ("hang", {"hang_seconds": 0.6}, "hung: it did nothing"),
        ("spin", {"step_seconds": 1.0}, "hung: one step ran"),
    ],
)
def test_a_request_that_breaks_its_stage_does_not_take_its_batch_along(words, order, rules, cause):
    with Omni(words, overrides={f"supervision.{k}": v for k, v in rules.items()}) as omni:
        results = omni.generate(["a b c", f"d {order}@talker", LONG])
        assert next(results).text == "a b c "
        with pytest.raises(StageError, match=f"stage 'talker' {cause}"):
            next(results)
        np.testing.assert_array_equal(next(results).audio, beeps(LONG))


def test_a_long_busy_step_is_not_taken_for_a_hang(words):
    async def scenario(omni):
        await omni.stream("work@talker").result()
        assert replica(omni, "talker")["restarts"] == 0

    running(words, {"supervision.hang_seconds": 0.6}, scenario)


def test_a_crash_loop_ends_in_a_clear_error(words, tmp_path):
    async def scenario(omni):
        (tmp_path / "broken").touch()
        os.kill(replica(omni, "talker")["pid"], signal.SIGKILL)
        with pytest.raises(StageError, match=r"weights are gone.*given up after 2 restarts"):
            await omni.stream("a b").result()
        assert omni.health()["status"] == "failed"
        with pytest.raises(Unavailable, match="stage 'talker'"):
            omni.stream("a b")

    broken = {"talker.engine_args.fail_to_start_if": str(tmp_path / "broken")}
    running(words, {**broken, "supervision.max_restarts": 2}, scenario)


def test_a_stage_that_cannot_start_says_why_and_leaves_nothing(words):
    before = psutil.Process().children()
    with pytest.raises(StageError, match=r"stage 'vocoder' .*the weights are gone"):
        Omni(words, overrides={"vocoder.engine_args.fail_to_start_if": str(words)})
    assert psutil.Process().children() == before


@pytest.mark.timeout(60)
def test_a_setting_that_no_process_can_be_given_ends_the_start(words):
    with pytest.raises(ConfigError, match="cannot be sent to a stage"):
        Omni(words, overrides={"thinker.sampling.max_tokens": 10**20})
    with pytest.raises(StageError, match=r"stage 'thinker' .*illegal environment variable"):
        Omni(words, overrides={"thinker.env": {"A=B": "c"}})


def test_threads_win_over_an_inherited_number_and_any_signal_is_reported(words, monkeypatch):
    async def scenario(omni):
        stages = [psutil.Process(replica(omni, name)["pid"]) for name in ("thinker", "talker")]
        assert [stage.environ()["OMP_NUM_THREADS"] for stage in stages] == ["3", "1"]
        stages[0].send_signal(nameless := signal.SIGRTMIN + 6)
        with pytest.raises(StageError, match=f"was killed by signal {nameless}"):
            await omni.stream("a").result()

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    running(words, {"thinker.threads": 3, "supervision.max_restarts": 0}, scenario)


def test_no_stage_outlives_a_killed_front_even_in_mid_step(words):
    script = f"""if True:
        import sys, omni_serve
        omni = omni_serve.Omni({str(words)!r})
        next(omni.generate("a"))
        print("torch" in sys.modules, flush=True)
        next(omni.generate("spin@thinker"))"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as front:
        assert front.stdout.readline() == b"False\n"
        stages = psutil.Process(front.pid).children()
        time.sleep(0.3)
        front.kill()
    _, alive = psutil.wait_procs(stages, timeout=5)
    assert len(stages) == 3 and all(stage.status() == "zombie" for stage in alive)


def test_aborted_streams_leave_nothing_and_idle_stages_use_no_cpu(words):
    async def scenario(omni):
        processes = [psutil.Process(), *psutil.Process().children()]
        descriptors = [process.num_fds() for process in processes]
        for _ in range(100):
            async with omni.stream(LONG) as stream:
                await anext(stream)
            assert stream.finish_reason == "cancelled"
        assert b"omni_requests_in_flight 0.0" in omni.metrics()
        assert (await omni.stream("a").result()).text == "a "
        assert [process.num_fds() for process in processes] == descriptors
        before = [sum(process.cpu_times()[:2]) for process in processes[1:]]
        await asyncio.sleep(1)
        after = [sum(process.cpu_times()[:2]) for process in processes[1:]]
        assert max(np.subtract(after, before)) < 0.1

    running(words, {}, scenario)


def test_the_trace_shows_a_request_across_its_stages(words, tmp_path):
    async def scenario(omni):
        await omni.stream("a b", request_id="mine").result()

    running(words, {}, scenario, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    (group,) = [event["pid"] for event in events if event["args"].get("name") == "mine"]
    spans = {event["name"] for event in events if event["pid"] == group and event["ph"] == "X"}
    assert spans == {"thinker", "talker", "vocoder", "until first audio", "done"}


@pytest.fixture(scope="module")
def omni(words):
    with Omni(words, overrides={"limits.max_text_chars": 5000, "limits.max_messages": 2}) as omni:
        yield omni


def test_verbatim_text_skips_the_thinker_and_loses_nothing_between_pieces(omni):
    text = "crash@thinker " + " ".join(f"word{n}" for n in range(400))
    (result,) = omni.generate([text], verbatim=True)
    assert result.text == text
    np.testing.assert_array_equal(result.audio, beeps(text))


def test_results_keep_the_prompts_order_and_their_seeds(omni):
    prompts = [{"prompt": "x " * (50 - n), "seed": n} for n in range(50)]
    results = [(r.seed, len(r.text) // 2) for r in omni.generate(iter(prompts), seed=99)]
    assert results == [(n, 50 - n) for n in range(50)]


IMAGE = {"role": "user", "content": [{"type": "image", "data": b"..."}]}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" \t ", {}, "prompt is blank"),
        (" \t ", {"verbatim": True}, "input is blank"),
        ("a\ud800", {}, "not valid Unicode"),
        ("x" * 5001, {}, r"limits\.max_text_chars"),
        (7, {}, "a str or a dict"),
        ({"promt": "a"}, {}, "unknown key 'promt'"),
        ({"prompt_token_ids": [1]}, {}, "does not take prompt_token_ids"),
        ({"messages": [IMAGE]}, {}, "does not take image"),
        ({"messages": [{"role": "user", "content": "a"}] * 3}, {}, r"limits\.max_messages"),
        ("a", {"seed": 1.5}, "seed must be an integer"),
        ("a", {"sampling": {"top_p": 2}}, "top_p"),
        ("a", {"modalities": ["video"]}, "this pipeline gives"),
        ("a", {"request_id": 5}, "request_id: Expected `str`"),
        ("a", {"spoken_form": None}, "spoken_form: Expected `bool`"),
        ("a", {"sampling": {"max_tokens": 10**20}}, "sampling: "),
        ("a", {"request_id": "\ud800"}, "request_id: .*surrogate"),
    ],
)
def test_a_bad_request_names_its_cause(omni, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        next(omni.generate([prompt], **options))


def test_a_stage_runs_in_the_python_that_it_names(words, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ntouch "{tmp_path}/used"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    with Omni(words, overrides={"talker.python": python}) as omni:
        assert next(omni.generate("a")).text == "a "
    assert (tmp_path / "used").exists()
    with pytest.raises(StageError, match=r"stage 'talker' could not be launched.*nowhere"):
        Omni(words, overrides={"talker.python": tmp_path / "nowhere"})


def test_a_message_of_many_slices_arrives_whole_and_in_order(words):
    prompts = ["x" * 3_500_000 + " a", "b c"]
    with Omni(words, overrides={"limits.max_text_chars": 4_000_000}) as omni:
        results = omni.generate(prompts, modalities=["text"])
        assert [result.text.strip() for result in results] == prompts
