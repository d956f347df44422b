"""Drives Pocket TTS's two engines and the processor between them, in this process."""

from concurrent.futures import wait

import numpy as np
import yaml

from omni_serve.engines import Context
from omni_serve.engines.chunking import Chunking
from omni_serve.models.pocket_tts.talker import PocketTalker
from omni_serve.models.pocket_tts.vocoder import PocketVocoder
from omni_serve.payload import Chunk
from omni_serve.types.request import Request
from omni_serve.types.voice import Voice
from scripts.tiny_pocket_tts import hum
from stage_processors.pocket_tts import talker2vocoder
from tests.models.driving import build, drive


class PatientTalker(PocketTalker):
    """`drive` does not wait, so each voice is ready before its request goes on."""

    def add(self, id, payload):
        super().add(id, payload)
        wait(self._states[id].prefixes.values())


def talker_of(path, temperature=0, **stage):
    return build(PatientTalker, path, sampling={"temperature": temperature}, **stage)


def vocoder_of(path, **stage):
    return build(PocketVocoder, path, **stage)


def variant(path, folder, **keys):
    """A copy of a model's YAML with other top-level keys."""
    copy = folder / "variant.yaml"
    copy.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))
    return copy


def recording(seed=7, seconds=1.3):
    """It ends in the middle of a frame, after a silence that must be cut."""
    return Voice(recording=np.pad(hum(seed, seconds), (0, 5000)).tobytes())


def sentences(*texts):
    return [{"text": text, "waits": True} for text in texts]


def latents(run):
    return np.array(run.joined("codes"))


def vocode(vocoder, runs, live=True, **chunking):
    """Each talker's run as audio, all in one batch."""
    inputs = []
    for run in runs:
        context = Context(Request(id="", live=live), Chunking(**chunking))
        chunks = [*map(Chunk, run.chunks), Chunk({}, last=True)]
        inputs.append([payload for chunk in chunks for payload in talker2vocoder(chunk, context)])
    return [np.array(run.joined("audio")) for run in drive(vocoder, inputs)]


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - theirs.mean())
