"""The codec runner and vocoder with Code2Wav, against the model's whole decode."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen

from omni_serve.errors import PayloadError
from omni_serve.generation.codec.compiled import CompiledConv, CompiledResidual
from omni_serve.generation.codec.decoder import CodecStream
from omni_serve.generation.codec.layers import StreamingConv1d
from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.generation.torch import graphs as graphs_module
from omni_serve.models.qwen.vocoder import build_decoder
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from scripts.tiny_common import fill
from scripts.tiny_qwen_omni import qwen3_settings
from tests.models.capture import FakeCuda, Operations
from tests.models.driving import build, drive

CODES = np.random.default_rng(0).integers(0, 64, (6, 30, 4))


class Omni(CodecVocoder):
    """Two heads share each key."""

    @classmethod
    def network(cls):
        sizes = {**qwen3_settings()["code2wav_config"], "num_attention_heads": 4}
        config = qwen.Qwen3OmniMoeCode2WavConfig(**sizes)
        model = qwen.Qwen3OmniMoeCode2Wav(config).eval().requires_grad_(False)
        fill(model)
        return model

    def load_decoder(self):
        return build_decoder(self.network())

    @classmethod
    def whole(cls, codes):
        samples = cls.network()(torch.from_numpy(codes).mT)[:, 0].numpy()
        assert samples.std() > 0.01
        return samples


class Untrimmed(Omni):
    """Like Qwen3-TTS's: a convolution comes before the transformer, and no sample is lost."""

    @classmethod
    def network(cls):
        model = super().network()
        model.pre_conv = qwen.Qwen3OmniMoeCausalConvNet(32, 32, 3).requires_grad_(False)
        fill(model)
        for module in model.modules():
            if isinstance(module, qwen.Qwen3OmniMoeCausalTransConvNet):
                module.left_pad = 0

        def convolve_first(_, args, options):
            return args, {"inputs_embeds": model.pre_conv(options["inputs_embeds"].mT).mT}

        model.pre_transformer.register_forward_pre_hook(convolve_first, with_kwargs=True)
        return model

    def load_decoder(self):
        model = self.network()
        decoder = build_decoder(model)
        decoder.to_latents.layers.insert(1, StreamingConv1d(model.pre_conv.conv))
        return decoder


class OnMeta(Omni):
    @classmethod
    def network(cls):
        return super().network().to("meta")


def vocoder(family=Omni, graphs=True, **stage):
    return build(family, "none", engine_args={"graphs": graphs}, **stage)


def chunks(codes, cuts):
    return [{"codes": piece} for piece in np.split(codes, cuts)]


def audio(run):
    return np.concatenate([chunk["audio"] for chunk in run.chunks])


@pytest.mark.parametrize(("family", "graphs"), [(Omni, False), (Omni, True), (Untrimmed, True)])
def test_any_cutting_in_any_company_equals_the_whole_decode(family, graphs):
    """Six streams pass through four slots, which begin full of rubbish."""
    runner = vocoder(family, graphs, max_batch_size=2, max_batch_tokens=12).runner
    whole = family.whole(CODES)
    assert whole.shape[1] == 30 * 1920 - (555 if family is Omni else 0)
    for buffer in runner.pool.buffers.values():
        buffer.fill_(torch.nan)
    turn = st.dictionaries(st.integers(0, 5), st.integers(1, 10), min_size=1, max_size=4)

    @settings(max_examples=6, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(turn, st.integers(0, 11)), min_size=5, max_size=7))
    def check(turns):
        streams, heard = [CodecStream() for _ in CODES], [0] * len(CODES)
        for counts, leaving in turns:
            pieces = {i: CODES[i, streams[i].num_frames :][:count] for i, count in counts.items()}
            pieces = {i: piece for i, piece in pieces.items() if len(piece)}
            if not pieces:
                continue
            decoded = runner.decode([streams[i] for i in pieces], list(pieces.values()))
            for i, samples in zip(pieces, decoded, strict=True):
                end = whole.shape[1] - 1920 * (30 - streams[i].num_frames)
                np.testing.assert_allclose(samples, whole[i, heard[i] : end], atol=1e-5)
                heard[i] = end
            if leaving < len(streams):
                runner.release(streams[leaving])
                streams[leaving], heard[leaving] = CodecStream(), 0

    check()


def test_more_streams_than_slots_take_turns():
    runner, streams = vocoder(max_batch_size=1).runner, [CodecStream() for _ in range(3)]
    turns = [
        [runner.decode([stream], [own])[0] for stream, own in zip(streams, codes, strict=True)]
        for codes in np.split(CODES[:3, :12], 3, axis=1)
    ]
    np.testing.assert_allclose(np.hstack(turns), Omni.whole(CODES[:3, :12]), atol=1e-5)


def test_graphs_captured_at_the_start_serve_every_later_batch(monkeypatch):
    cuda, graphs = FakeCuda(monkeypatch), graphs_module.Graphs
    monkeypatch.setattr(
        "omni_serve.generation.codec.decoder.Graphs",
        lambda _, setting: graphs(cuda.device, setting),
    )
    engine = vocoder(graphs="auto", max_batch_tokens=6)
    assert len(cuda.graphs) == len([1, 2, 4, 6])
    monkeypatch.setattr(engine.decoder.to_latents, "forward", None)
    cuts = [1, 2, 5], [3], [2, 9]
    runs = drive(engine, list(map(chunks, CODES[:3, :12], cuts)), every=1)
    np.testing.assert_allclose(list(map(audio, runs)), Omni.whole(CODES[:3, :12]), atol=1e-5)
    assert not engine.runner.slots


def test_the_step_reads_no_value_on_the_host():
    """Meta tensors have no values, so a shape or a branch that depends on one would raise."""
    addresses, codes = torch.empty(8, 6, dtype=torch.long, device="meta").split([2, 4], 1)
    assert vocoder(OnMeta).runner.forward(addresses, codes).shape == (8, 1920)


def test_sixteen_requests_take_as_many_operations_as_one():
    runner, counts = vocoder(graphs=True, max_batch_size=16).runner, []
    for size in (1, 16):
        with Operations() as operations:
            runner.decode([CodecStream() for _ in range(size)], [CODES[0, :2]] * size)
        counts.append(len(operations.names))
    assert counts[0] == counts[1] > 100


def test_a_reference_is_decoded_once_and_never_heard():
    engine, reference = vocoder(Untrimmed, max_batch_tokens=4), CODES[0, :17]
    expected = Untrimmed.whole(CODES[:1, :20])[0, 17 * 1920 :]
    part = [{"reference": reference, "codes": CODES[0, 17:18]}, {"codes": CODES[0, 18:20]}]
    for buffer in engine.runner.pool.buffers.values():
        buffer.fill_(np.nan)  # The first seven frames are prefilled, and leave these as they are.
    steps = []
    (run,) = drive(engine, [part * 2], batches=steps)
    np.testing.assert_allclose(audio(run), np.tile(expected, 2), atol=1e-5)
    assert len(steps) == 3 + 2 + 2
    (rest,) = drive(vocoder(Untrimmed), [part * 2], sent=run.marks[:3])
    np.testing.assert_allclose(audio(rest), expected[1920:], atol=1e-5)


def test_the_default_on_a_cpu_is_compiled_and_far_nearer_than_opus():
    """Three streams with different cuts pass through two slots, which begin full of NaN."""
    engine = vocoder(graphs="auto", dtype="auto", devices="cpu", max_batch_size=2)
    kinds = {type(layer) for layer in engine.decoder.modules()}
    assert {CompiledConv, CompiledResidual} < kinds
    for buffer in engine.runner.pool.buffers.values():
        buffer.fill_(torch.nan)
    cuts = [1, 2, 5], [3], [2, 9]
    runs = drive(engine, list(map(chunks, CODES[:3], cuts)), batch=2)
    for ours, exact in zip(map(audio, runs), Omni.whole(CODES[:3]), strict=True):
        assert log_mel_distance(ours, exact) < log_mel_distance(through_opus(exact), exact) / 10
        assert np.abs(ours - exact).max() < exact.std() / 100


def test_compiled_samples_do_not_depend_on_how_many_cores_the_load_leaves():
    engine = vocoder(Untrimmed, graphs="auto", dtype="auto", devices="cpu")
    select = engine.select
    takes = []
    for threads in (1, 2, 3):
        engine.select = lambda ids, _, threads=threads: select(ids, threads)
        (run,) = drive(engine, [chunks(CODES[0], [1, 3, 9])])
        takes.append(audio(run).tobytes())
        assert torch.get_num_threads() == 1
    assert len(set(takes)) == 1


@pytest.mark.parametrize("graphs", [False, True])
def test_compiled_layers_go_on_from_a_reference_whatever_their_slot_held(graphs):
    engine = vocoder(Untrimmed, graphs, dtype="auto", devices="cpu")
    for buffer in engine.runner.pool.buffers.values():
        buffer.fill_(torch.nan)
    (run,) = drive(engine, [[{"reference": CODES[0, :17], "codes": CODES[0, 17:20]}]])
    exact = Untrimmed.whole(CODES[:1, :20])[0, 17 * 1920 :]
    assert np.abs(audio(run) - exact).max() < exact.std() / 100


@pytest.mark.parametrize("codes", [[[0, 0, 0, 64]], [[-1, 0, 0, 0]], [[0, 0, 0]], [0, 0, 0, 0]])
def test_codes_that_the_model_lacks_are_refused(codes):
    with pytest.raises(PayloadError, match="4 codes, each from 0 to 63"):
        drive(vocoder(), [[{"codes": np.array(codes)}]])
