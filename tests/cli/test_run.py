import json
import signal
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

from omni_serve.batch.runner import with_media
from omni_serve.cli import main
from tests.engines_for_tests import beeps, write_pipeline

ROOT = Path(__file__).parents[2]
LISTS = {"manifest.jsonl", "metadata.jsonl"}


@pytest.fixture
def job(tmp_path):
    def flags(lines, *more):
        (tmp_path / "prompts.txt").write_text("\n".join(lines))
        paths = {"--config": write_pipeline(tmp_path), "--txt-prompts": tmp_path / "prompts.txt"}
        paths["--output-wav"] = tmp_path / "out"
        return [*(str(part) for pair in paths.items() for part in pair), *more]

    return flags


def manifest(tmp_path):
    return list(map(json.loads, (tmp_path / "out/manifest.jsonl").read_text().splitlines()))


def assert_says(path, text):
    with wave.open(str(path)) as wav:
        assert (wav.getframerate(), wav.getnchannels(), wav.getsampwidth()) == (24_000, 1, 2)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2") / 32768
    np.testing.assert_allclose(samples, beeps(text), atol=1e-4)


def test_a_failed_prompt_is_counted_and_resume_makes_only_that_one(job, tmp_path, caplog):
    out, lines = tmp_path / "out", ["one", "", "raise@processor", "three more words"]
    assert main(["run", *job(lines, "--seed", "7", "--trace", str(tmp_path / "trace"))]) == 1
    assert (out / "00002.txt").read_text() == (
        "Prompt:\nthree more words\nvllm_text_output:\nthree more words\n"
    )
    assert_says(out / "output_0.wav", "one")
    assert_says(out / "output_2.wav", "three more words")
    good, bad, _ = manifest(tmp_path)
    assert good.items() >= {"wav": "output_0.wav", "seconds": 0.1, "seed": 7, "error": None}.items()
    assert "talker" in bad["error"] and bad["wav"] is None and not (out / "output_1.wav").exists()
    assert "prompt 1 failed" in caplog.text
    assert json.loads((tmp_path / "trace").read_text())

    kept, lines[2] = (out / "output_0.wav").stat().st_ino, "two"
    assert main(["run", *job(lines, "--seed", "7")]) == 2
    assert main(["run", *job(lines, "--seed", "7", "--resume")]) == 0
    assert_says(out / "output_1.wav", "two")
    assert (out / "output_0.wav").stat().st_ino == kept
    assert [record["error"] for record in manifest(tmp_path)] == [None] * 3


def test_verbatim_never_starts_the_thinker_and_waits_for_room(job, tmp_path):
    lines = [
        json.dumps({"prompt": f"word{n} end", "id": f"n{n}", "seed": n or None}) for n in range(9)
    ]
    broken = f"thinker.engine_args.fail_to_start_if={tmp_path}"
    flags = [
        "--set",
        broken,
        "--set",
        "limits.max_requests=2",
        "--seed",
        "99",
        "--num-prompts",
        "6",
    ]
    assert main(["run", *job(lines, "--verbatim", *flags)]) == 0
    assert [record["seed"] for record in manifest(tmp_path)] == [99, 1, 2, 3, 4, 5]
    assert_says(tmp_path / "out/n5.wav", "word5 end")
    assert (tmp_path / "out/n5.txt").read_text().endswith("vllm_text_output:\nword5 end\n")


def test_a_table_becomes_a_data_set(job, tmp_path):
    table, out = tmp_path / "lines.csv", tmp_path / "out"
    table.write_text("ID;Text;Speed;Topic\na;one two;;x\nb;one two;0,5;y\nc;raise@processor;;z\n")
    flags = ["--format=flac", "--sample-rate=16000", "--speed=2", "--modalities=audio"]
    assert main(["run", *job([], "--txt-prompts", str(table), *flags)]) == 1
    rows = list(map(json.loads, (out / "metadata.jsonl").read_text().splitlines()))
    found = [(row["file_name"], row["spoken_text"], row["speed"], row["Topic"]) for row in rows]
    assert found == [("a.flac", "one two", 2, "x"), ("b.flac", "one two", 0.5, "y")]
    files = [soundfile.info(out / row["file_name"]) for row in rows]
    assert [(f.format, f.samplerate, f.frames) for f in files] == [
        ("FLAC", 16_000, 1600),
        ("FLAC", 16_000, 6400),
    ]


def test_text_alone_writes_no_wav(job, tmp_path):
    assert main(["run", *job(["raise@talker"], "--modalities", "text")]) == 0
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["00000.txt", "manifest.jsonl"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_resume_finishes(job, tmp_path, number):
    lines = [f"prompt{n} of many" for n in range(60)]
    flags = job(lines, "--set", "vocoder.engine_args.delay=0.02")
    command = [sys.executable, ROOT / "scripts/end2end.py", *flags, "--set=limits.max_requests=2"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "out/output_1.wav").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        said = process.communicate()[1]
    assert process.returncode == 128 + number
    assert "--resume finishes them" in said and "Traceback" not in said
    listed = {name for record in manifest(tmp_path) for name in record["files"]}
    assert {path.name for path in (tmp_path / "out").iterdir()} == listed | LISTS

    assert main(["run", *flags, "--resume"]) == 0
    assert [record["prompt"] for record in manifest(tmp_path)] == lines
    for index, line in enumerate(lines):
        assert_says(tmp_path / f"out/output_{index}.wav", line)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--modalities", "video"], "this pipeline gives text,audio"),
        (["--modalities", "text", "--verbatim"], "--verbatim needs audio"),
        (["--captions", "srt"], "no word timings"),
        (["--query-type", "use_image"], "needs --image-path"),
        (["--query-type", "text", "--image-path", __file__], "takes no --image-path"),
        (["--query-type", "mixed", "--image-path", __file__], "does not take image input"),
        (["--audio-path", "missing.wav"], "cannot read missing.wav"),
        (["--txt-prompts", "missing.txt"], "cannot read missing.txt"),
        (["--output-wav", f"{__file__}/out"], "Choose a place that you can write to"),
        (["--speed", "0"], "--speed must be a number from 0.25 to 4"),
        (["--format", "opus", "--sample-rate", "44100"], "for opus is one of 8000,"),
        (["--modalities", "text", "--sample-rate", "8000"], "--sample-rate needs audio"),
        (["--num-prompts", "0"], "1 or more"),
        (["--set", "thinker.replicas"], "KEY=VALUE"),
    ],
)
def test_bad_usage_ends_with_status_2_and_its_cause(job, capsys, flags, says):
    assert main(["run", *job(["hello"], *flags)]) == 2
    assert says in capsys.readouterr().err


def test_a_prompt_file_that_is_not_unicode_needs_its_encoding_named(job, tmp_path, capsys):
    flags = ["run", *job([], "--modalities=text", "--overwrite")]
    (tmp_path / "prompts.txt").write_bytes("Привет".encode("cp1251"))
    assert main(flags) == 2
    assert "--encoding cp1252" in capsys.readouterr().err
    assert main([*flags, "--encoding=cp1251"]) == 0
    assert manifest(tmp_path)[0]["prompt"] == "Привет"


def test_results_never_replace_the_prompt_file(job, tmp_path, capsys):
    flags = job(['{"id": "prompts", "prompt": "a"}'], "--output-wav", str(tmp_path), "--overwrite")
    assert main(["run", *flags]) == 2
    assert "would replace" in capsys.readouterr().err


def test_media_goes_before_the_question():
    image = {"type": "image", "data": b"png"}
    content = [image, {"type": "text", "text": "What?"}]
    body = with_media({"prompt": "What?", "json_schema": {}}, [image])
    assert body == {"messages": [{"role": "user", "content": content}], "json_schema": {}}
