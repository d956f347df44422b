"""Starting some of a pipeline's stages, and what the warm-up sends to them."""

import asyncio

import numpy as np
import pytest

from omni_serve import AsyncOmni
from omni_serve.client.warm_up import SAMPLE_QUESTION, SAMPLE_TEXT, _sample_requests
from omni_serve.engines import Abilities
from tests.engines_for_tests import beeps, write_pipeline


@pytest.fixture
def words(tmp_path):
    return write_pipeline(tmp_path)


@pytest.mark.parametrize("warm_up", [False, True])
def test_only_the_named_stages_start_and_they_read_text(words, warm_up):
    async def scenario():
        omni = AsyncOmni(words)
        await omni.start(["talker", "vocoder"], warm_up=warm_up)
        async with omni:
            assert [stage["name"] for stage in omni.health()["stages"]] == ["talker", "vocoder"]
            return await omni.stream("a b", verbatim=True).result()

    np.testing.assert_array_equal(asyncio.run(scenario()).audio, beeps("a b"))


@pytest.mark.parametrize(
    ("remote", "prompts"), [(False, [SAMPLE_QUESTION, SAMPLE_TEXT]), (True, [SAMPLE_TEXT])]
)
def test_the_warm_up_asks_nothing_of_a_remote_thinker(words, remote, prompts):
    registry = AsyncOmni(words).voice_registry
    registry.loaded = {"thinker": Abilities(prompts=frozenset({"messages"}), remote=remote)}
    requests = _sample_requests(registry.default_branch, lambda prompt, **_: prompt, registry)
    assert [request() for request in requests] == prompts
