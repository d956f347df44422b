"""Whisper as the judge of what a wav says."""

import functools
import re

import numpy as np
import soxr


@functools.cache
def _whisper():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    name = "openai/whisper-base"
    return WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(
        name
    )


def transcribe(audio, sample_rate=24_000):
    processor, model = _whisper()
    audio = soxr.resample(np.asarray(audio, np.float32), sample_rate, 16_000)
    long = {"truncation": False, "padding": "longest"} if len(audio) > 30 * 16_000 else {}
    inputs = processor(
        audio, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **long
    )
    ids = model.generate(**inputs, language="en", task="transcribe", return_timestamps=bool(long))
    return processor.batch_decode(ids, skip_special_tokens=True)[0].strip()


def word_error_rate(reference, heard):
    """Edits per word of the reference, after Whisper's own normaliser has evened out spelling."""
    normalize = _whisper()[0].tokenizer.normalize
    wanted, got = (re.findall(r"\w+", normalize(text)) for text in (reference, heard))
    row = list(range(len(got) + 1))
    for i, word in enumerate(wanted, 1):
        previous, row = row, [i]
        for j, other in enumerate(got, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (word != other)))
    return row[-1] / max(1, len(wanted))
