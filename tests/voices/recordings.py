"""Tones in place of speakers: `Mimic` answers at the pitch that it was given."""

import base64
import io
from pathlib import Path

import av
import numpy as np

CLONING = str(Path(__file__).parents[1] / "server/cloning.yaml")
_CODECS = {"wav": "pcm_s16le", "ipod": "aac", "mp3": "mp3", "webm": "libopus", "flac": "flac"}


def tone(hertz=300, seconds=2.0, format="wav", rate=16_000, layout="mono", level=0.3):
    time = np.arange(round(seconds * rate)) / rate
    samples = np.float32([level * np.sin(2 * np.pi * hertz * time)] * (1 + (layout == "stereo")))
    frame, file = av.AudioFrame.from_ndarray(samples, "fltp", layout), io.BytesIO()
    frame.sample_rate = rate
    with av.open(file, "w", format) as container:
        stream = container.add_stream(_CODECS[format], rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def uri(data):
    return f"data:audio/wav;base64,{base64.b64encode(data).decode()}"


def pitch(audio):
    audio = np.frombuffer(audio, "<i2") if isinstance(audio, bytes) else audio
    return round(np.abs(np.fft.rfft(audio)).argmax() * 24_000 / len(audio), -1)
