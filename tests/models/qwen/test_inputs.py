"""Pictures, and the cutting of verbatim text."""

import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_serve.errors import InvalidRequest
from omni_serve.loading import pictures
from omni_serve.models.qwen.verbatim import split
from tests.models.qwen.reference import pixels, video


@given(st.text("ab .,\n。", max_size=60), st.integers(1, 12))
def test_parts_add_up_to_the_text_and_keep_the_limit(text, limit):
    parts = split(text, range(len(text)), limit)
    assert "".join(parts) == text
    assert all(0 < len(part) <= limit for part in parts)


def test_a_part_ends_with_a_sentence_or_else_a_word():
    text = "One, two. Three four five six"
    assert split(text, range(len(text)), 17) == ["One, two. ", "Three four five ", "six"]


def test_video_is_sampled_by_time():
    frames = list(pictures.decode_video(video(25, rate=10)["data"], 2.0, 60))
    np.testing.assert_array_equal(frames, pixels(25, 64, 96)[::5])
    with pytest.raises(InvalidRequest, match="longer than 2 seconds"):
        list(pictures.decode_video(video(25, rate=10)["data"], 2.0, 2))


def test_video_of_an_unknown_codec_is_the_callers_error():
    data = video(2)["data"].replace(b"FFV1", b"WWWW")
    with pytest.raises(InvalidRequest, match="unknown codec"):
        list(pictures.decode_video(data, 2.0, 60))


def test_an_image_is_turned_upright_and_laid_on_white():
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (30, 10), (0, 0, 0, 0)).save(file, "png", exif=exif)
    decoded = pictures.decode_image(file.getvalue())
    assert (decoded.size, decoded.getpixel((0, 0))) == ((10, 30), (255, 255, 255))


def test_without_the_vision_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InvalidRequest, match=r"\.\[vision\]"):
        pictures.require_pillow()
