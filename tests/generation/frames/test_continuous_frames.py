"""A family with continuous frames gets the whole generation core without machinery of its own."""

import numpy as np
import pytest
import torch

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.frames import runner, torch_runner
from omni_serve.generation.torch import decode_graphs
from omni_serve.generation.torch.graphs import Graphs
from tests.generation.frames.latent_talker import (
    FRAMES_AFTER_THE_FLAG,
    LATENT,
    LatentTalker,
    noise_of,
    write_checkpoint,
)
from tests.models.capture import FakeCuda
from tests.models.driving import build, drive

TEXTS = [["Hi."], ["A sentence that takes several steps to read.", "And more."], ["No."], ["Yes?"]]
INPUTS = [[{"text": text} for text in texts] for texts in TEXTS]
SEEDS = [0, 1, 2, 3]
TEMPERATURE = 0.3
MAX_FRAMES = 30


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    return folder, write_checkpoint(folder)


@pytest.fixture(scope="module")
def expected(checkpoint):
    """Each request's latents, from a plain loop that reads the whole sequence for every frame."""
    networks = checkpoint[1]

    def speak(text, key):
        inputs = networks.model.embed_tokens(torch.tensor([*text.encode(), 0]))
        latents = []
        count = MAX_FRAMES - 1
        while len(latents) < count:
            state = networks.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1]
            frame = networks.frames(state, noise_of(key, len(latents), TEMPERATURE))
            latents.append(frame[:LATENT].numpy())
            if frame[-1] > 0:
                count = min(count, len(latents) + FRAMES_AFTER_THE_FLAG)
            inputs = torch.cat([inputs, networks.latent_in(frame[:LATENT])[None]])
        return latents

    return [
        np.concatenate([speak(text, (seed, number)) for number, text in enumerate(texts, 1)])
        for texts, seed in zip(TEXTS, SEEDS, strict=True)
    ]


def talker_of(checkpoint, **stage):
    sampling = {"temperature": TEMPERATURE, "max_tokens": MAX_FRAMES}
    return build(LatentTalker, checkpoint[0], sampling=sampling, max_batch_tokens=16, **stage)


def assert_latents(runs, expected):
    for run, latents in zip(runs, expected, strict=True):
        np.testing.assert_allclose(run.joined("latents"), latents, atol=1e-4)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_latents_equal_a_plain_loops_in_any_batch(checkpoint, expected, batch, graphs):
    talker = talker_of(checkpoint, engine_args={"graphs": graphs})
    runs = drive(talker, INPUTS, batch=batch, every=1, seed=SEEDS)
    assert_latents(runs, expected)
    assert "stop" in {run.finish_reason for run in runs}
    assert not talker.runner.pool.slots


def test_replayed_graphs_in_a_full_pool_give_the_same_latents(checkpoint, expected, monkeypatch):
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    monkeypatch.setattr(torch_runner, "pool_size", lambda *_: 90)
    talker = talker_of(checkpoint, max_batch_size=4)
    captured = len(cuda.graphs)
    batches = []
    assert_latents(drive(talker, INPUTS, seed=SEEDS, batches=batches), expected)
    assert len(cuda.graphs) == captured == len(["1 row", "2 rows", "4 rows", "16 positions"])
    assert len(batches[1]) < len(batches[0])


def test_a_request_resumed_at_any_frame_sends_what_was_missing(checkpoint, expected):
    talker = talker_of(checkpoint)
    (whole,) = drive(talker, INPUTS[1:2], seed=1)
    for cut in range(1, len(whole.marks)):
        resumed = drive(talker, INPUTS[1:2], seed=1, sent=whole.marks[:cut])
        assert_latents(resumed, [expected[1][cut:]])


def test_on_the_int8_kernels_latents_stay_near_and_ignore_the_batch(checkpoint, expected):
    talker = talker_of(checkpoint, dtype="auto", devices="cpu")
    assert isinstance(talker.runner, runner.Int8FrameRunner)
    alone = drive(talker, INPUTS, batch=1, seed=SEEDS)
    together = drive(talker, INPUTS, every=1, seed=SEEDS)
    for one, other, exact in zip(alone, together, expected, strict=True):
        # The float32 layers around the kernels round by the batch, which may move an 8-bit step.
        np.testing.assert_allclose(
            one.joined("latents")[:3], other.joined("latents")[:3], atol=0.02
        )
        error = one.joined("latents")[:3] - exact[:3]
        assert 0 < error.std() < 0.05 * exact.std()
    assert not talker.runner.caches


def test_a_latent_that_is_not_finite_fails_only_its_request(checkpoint, expected):
    talker = talker_of(checkpoint)
    talker.model.networks.model.embed_tokens.weight[ord("!")] = torch.nan
    good, bad = drive(talker, [INPUTS[0], [{"text": "Oh!"}]], seed=0)
    assert isinstance(bad.error, FloatingPointError) and not bad.chunks
    assert_latents([good], expected[:1])


def test_sampling_that_the_family_would_ignore_is_refused(checkpoint):
    with pytest.raises(ConfigError, match=r"top_k: .* has only temperature"):
        build(LatentTalker, checkpoint[0], sampling={"top_k": 5})
    with pytest.raises(InvalidRequest, match="top_p"):
        drive(talker_of(checkpoint), INPUTS[:1], talker_sampling={"top_p": 0.5})
