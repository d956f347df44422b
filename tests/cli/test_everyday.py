"""`say`, `transcribe` and `voices`."""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
from huggingface_hub import constants

from omni_serve.cli import main, transcribe
from omni_serve.cli.families import shipped_pipeline_with
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.text_file import decode_stream
from tests.server.live import eventually
from tests.speaking import MAN, silence, speak, wav

SAID = "There is a small house behind the mountain."
models = pytest.mark.models


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def start(*args, **environment):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "omni_serve", *args]
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


@models
def test_say_replaces_a_file_through_its_link_and_prints_nothing(folder, capsys):
    (folder / "old.flac").write_text("old")
    (folder / "link.flac").symlink_to("old.flac")
    assert main(["say", "Good", "morning.", "--voice", MAN, "-o", "link.flac"]) == 0
    assert 0.4 < soundfile.info("old.flac").duration < 2
    assert (folder / "link.flac").is_symlink() and capsys.readouterr().out == ""


@models
def test_say_speaks_before_its_input_ends_and_stops_quietly_when_its_reader_leaves():
    with start("say", "-o", "-") as say:
        say.stdin.write(f"{SAID}\n".encode())
        say.stdin.flush()
        assert say.stdout.read(20_000).startswith(b"RIFF")
        say.stdout.close()
        say.stdin.write(b"And more. " * 50)
        say.stdin.flush()
        assert (say.wait(), say.stderr.read()) == (141, b"")


@models
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_say_leaves_the_old_file_and_no_other(folder, number):
    (folder / "a.wav").write_text("old")
    with start("say", "-o", "a.wav") as say:
        say.stdin.write(f"{SAID} And".encode())
        say.stdin.flush()
        eventually(lambda: any(path.stat().st_size > 999 for path in folder.iterdir()), 120)
        say.send_signal(number)
        assert (say.wait(), say.stderr.read()) == (128 + number, b"")
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


@models
def test_say_plays_all_of_its_audio_on_the_sound_device(folder):
    # ALSA's `file` plugin stands for the device, and PulseAudio is told of no server.
    device = (
        f'pcm.!default {{ type file; slave.pcm {{ type null }}; file "|{sys.executable} keep.py" }}'
    )
    (folder / "alsa.conf").write_text(device)
    (folder / "keep.py").write_text(
        "import sys, time\n"
        "with open('played', 'wb') as file:\n"
        "    while piece := sys.stdin.buffer.read(9600):\n"
        "        file.write(piece)\n"
        "        time.sleep(0.02)\n"
    )
    environment = {"ALSA_CONFIG_PATH": "alsa.conf", "PULSE_SERVER": f"unix:{folder}/none"}
    with start("say", "Good morning.", "--seed=1", **environment) as say:
        assert (say.communicate()[1], say.returncode) == (b"", 0)
    assert main(["say", "Good morning.", "--seed=1", "-o", "written.wav"]) == 0
    played = np.fromfile("played", np.float32)
    written = soundfile.read("written.wav")[0]
    assert np.square(played).sum() == pytest.approx(np.square(written).sum(), rel=0.01)


def test_say_without_a_sound_device_names_the_flag_for_a_file(folder):
    (folder / "alsa.conf").touch()
    environment = {"ALSA_CONFIG_PATH": "alsa.conf", "PULSE_SERVER": f"unix:{folder}/none"}
    with start("say", "Hello.", **environment) as say:
        (line,) = say.communicate()[1].decode().splitlines()
    assert say.returncode == 1 and "no sound device" in line and "-o speech.wav" in line


@models
def test_phonemes_follow_the_pipelines_pronunciations(capsys):
    table = "talker.input.processor_args.pronunciations={Zorb: /zˈuːb/}"
    assert main(["say", "--phonemes", "--voice", MAN, "--set", table, "Zorb has 2. Yes!"]) == 0
    assert capsys.readouterr().out == "zˈuːb hɐz tˈuː.\njˈɛs!\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("say Hi -o a.txt", "must end in one of"),
        ("say Hi -o none/a.wav", "no folder none"),
        ("say Hi -o .", "not a folder"),
        ("say Hi --speed 9 -o a.wav", "--speed"),
        ("say Hi --phonemes -o a.wav", "makes no audio"),
        ("say Hi --voice talk.wav -o talk.wav", "would replace the recording"),
        ("say Hi --config default --voice af_heart -o a.wav", "use --config kokoro"),
        ("transcribe none.mp3", "no file none.mp3"),
        ("transcribe talk.wav -o talk.wav --format srt", "no transcript"),
        ("transcribe talk.wav -o talk.doc", "--format"),
        ("transcribe talk.wav talk.wav -o all.srt", "name a folder"),
        ("transcribe talk.wav --format srt -o .", "talk.srt exists"),
        ("transcribe talk.wav --config default", "--config voice"),
        ("run --config voice --audio-path talk.wav --captions srt", "transcribe talk.wav -o"),
        ("run --document talk.wav", "omni-serve transcribe"),
    ],
)
def test_a_slip_is_refused_with_its_cure_and_changes_nothing(folder, capsys, arguments, cause):
    files = {"talk.wav": wav(silence(1)), "talk.srt": b"corrected by hand"}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


@pytest.mark.parametrize(
    ("voice", "config"),
    [("onyx", "default"), (MAN, "default"), ("af_bella(2)+af_sky", "kokoro"), ("nobody", None)],
)
def test_a_voice_finds_its_pipeline(voice, config):
    assert shipped_pipeline_with(voice) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_standard_input_is_decoded_however_it_is_cut(encoding):
    pieces = (bytes([byte]) for byte in "Ça va ?\r\n山".encode(encoding))
    assert "".join(decode_stream(pieces, "it")) == "Ça va ?\n山"
    with pytest.raises(ConfigError, match="not text in UTF-8"):
        list(decode_stream(iter([b"caf\xe9"]), "it"))


@models
def test_transcribe_goes_on_past_a_bad_file_and_its_status_shows_damage(
    folder, capsys, monkeypatch
):
    data = wav(np.concatenate([silence(2), speak(SAID), silence(2)]))
    (folder / "bad.mp3").write_text("no audio")
    (folder / "cut.wav").write_bytes(data[:-32_000])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert main(["transcribe", "bad.mp3", "-", "--format", "json"]) == 1
    output, errors = capsys.readouterr()
    assert (json.loads(output)["text"], json.loads(output)["damage"]) == (SAID, [])
    assert "bad.mp3: cannot decode" in errors

    assert main(["transcribe", "cut.wav", "-o", "cut.vtt", "--model", "openai/whisper-tiny"]) == 1
    assert "mountain" in (folder / "cut.vtt").read_text()
    assert (folder / "cut.vtt").read_text().startswith("WEBVTT\n\n00:00:0")


def test_an_endless_pipe_fills_no_disk(monkeypatch):
    monkeypatch.setattr(transcribe, "_MAX_PIPED_BYTES", 1_000)
    with ExitStack() as cleanup, pytest.raises(InvalidRequest, match="a pipe may bring"):
        transcribe._recording("/dev/zero", cleanup)


def test_voices_lists_a_language_with_no_network(folder, capsys, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    assert main(["voices", "--config", "full", "--language", "Spanish", "--json"]) == 0
    languages = {voice["id"]: voice["language"] for voice in json.loads(capsys.readouterr().out)}
    assert {"es_MX-ald-medium", "ef_dora"} <= set(languages) and set(languages.values()) == {"es"}
    assert main(["voices", "--language", "xx"]) == 0
    assert "The languages are af, ar" in capsys.readouterr().err
