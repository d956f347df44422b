"""Speech for a listener to hear, from the default pipeline's voices. It is the same every time."""

import functools
import io
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16_000
WOMAN, MAN = "en_US-ljspeech-medium", "en_US-john-medium"


@functools.cache
def _voice(name):
    from piper import PiperVoice

    from omni_serve.models.piper import voice

    return PiperVoice.load(voice.find("rhasspy/piper-voices", name).graph)


@functools.cache
def speak(text, name=WOMAN):
    from piper import SynthesisConfig

    voice = _voice(name)
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return soxr.resample(audio / 2, voice.config.sample_rate, RATE)


def french():
    """Kokoro's ff_siwis: Ma famille habite dans une grande maison près de la mer."""
    return soundfile.read(Path(__file__).with_name("french.ogg"), dtype="float32")[0]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def wav(samples, rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return file.getvalue()


def words(text):
    return "".join(c if c.isalnum() else " " for c in text.lower()).split()
