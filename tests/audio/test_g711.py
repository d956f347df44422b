import av
import numpy as np
import pytest

from omni_serve.audio import g711

LAWS = pytest.mark.parametrize(("law", "codec"), [("ULAW", "pcm_mulaw"), ("ALAW", "pcm_alaw")])


@LAWS
def test_every_code_expands_as_in_ffmpeg(law, codec):
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    assert np.array_equal(g711.expand(bytes(range(256)), law), frame.to_ndarray()[0])


@LAWS
def test_every_sample_comes_back_within_a_step(law, codec):
    samples = np.arange(-32768, 32768)
    back = g711.expand(g711.compress(samples.astype("<i2").tobytes(), law), law)
    assert np.all(np.abs(back - samples) <= np.abs(samples) / 16 + 16)
