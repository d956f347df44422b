import io
import wave

import numpy as np
import pytest
import soundfile

from omni_serve.audio.decode import decode_audio
from omni_serve.audio.encode import FORMATS, Encoder
from omni_serve.audio.stretch import Stretcher
from omni_serve.errors import InvalidRequest

RATE = 24_000
TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(3 * RATE) / RATE)).astype(np.float32)
FILES = [name for name in FORMATS if name != "pcm"]


def encode(format, samples=TONE, chunks=10, **options):
    encoder = Encoder(format, **options)
    pieces = [encoder.feed(chunk) for chunk in np.array_split(samples, chunks)]
    return [*pieces, encoder.feed(samples[:0], last=True)]


def pitch(samples, rate=RATE):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def loudness(samples):
    """Of each 10 ms."""
    return samples[: len(samples) // 240 * 240].reshape(-1, 240).std(axis=1)


@pytest.mark.parametrize("format", FILES)
def test_a_chunked_tone_has_no_gap_and_keeps_its_tail(format):
    pieces = encode(format)
    assert all(pieces[:10]), "every chunk sends something at once"
    heard = decode_audio(b"".join(pieces), RATE, 10)
    assert 0 <= len(heard) - len(TONE) < 0.1 * RATE
    loud = np.flatnonzero(loudness(heard) > 0.25)
    assert len(loud) == loud[-1] - loud[0] + 1 >= 298


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_do_not_depend_on_the_chunks(format):
    assert b"".join(encode(format, chunks=1)) == b"".join(encode(format, chunks=37))


@pytest.mark.parametrize(
    ("format", "rate"), [(name, rate) for name in FILES for rate in FORMATS[name].rates]
)
def test_every_rate_keeps_pitch_and_length(format, rate):
    heard = decode_audio(b"".join(encode(format, TONE[:RATE], sample_rate=rate)), RATE, 10)
    assert pitch(heard) == pytest.approx(440, abs=2)
    assert 0.999 <= len(heard) / RATE < 1.3


def test_a_rate_that_the_codec_lacks_is_refused():
    with pytest.raises(InvalidRequest, match="48000"):
        Encoder("opus", 44_100)


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "opus"])
def test_a_file_gets_its_true_length(format):
    file = io.BytesIO()
    assert not any(encode(format, file=file))
    assert soundfile.info(io.BytesIO(file.getvalue())).frames == len(TONE)
    if format == "wav":
        with wave.open(io.BytesIO(file.getvalue())) as reader:
            assert reader.getnframes() == len(TONE)


def test_a_live_wav_has_one_header_of_unknown_size():
    data = b"".join(encode("wav"))
    assert data[4:8] == data[40:44] == b"\xff" * 4
    assert data[44:] == b"".join(encode("pcm"))


def test_loud_samples_clip_and_do_not_wrap():
    data = b"".join(encode("pcm", np.array([2, -2], np.float32), 1))
    assert np.frombuffer(data, "<i2").tolist() == [32767, -32767]


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac"])
def test_no_samples_are_still_a_valid_file(format):
    assert not decode_audio(b"".join(encode(format, TONE[:0], 1)), RATE, 1).round(3).any()


@pytest.mark.parametrize("speed", [0.25, 0.5, 0.9, 1.5, 2, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    stretcher = Stretcher(speed, RATE)
    heard = np.concatenate(
        [*map(stretcher.feed, np.array_split(TONE, 10)), stretcher.feed(TONE[:0], True)]
    )
    assert len(heard) == round(len(TONE) / speed)
    assert pitch(heard) == pytest.approx(440, abs=3)
    assert loudness(heard)[2 : -int(5 / min(speed, 1))].min() > 0.25


def test_samples_are_rounded_to_the_nearest_step():
    samples = np.random.default_rng(0).uniform(-1, 1, 10_000).astype(np.float32)
    pcm = np.frombuffer(b"".join(encode("pcm", samples)), "<i2")
    # The product is made in float32, whose own error is a thousandth of a step.
    assert np.abs(pcm - samples.astype(np.float64) * 32767).max() < 0.501
