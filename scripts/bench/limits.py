"""How far each default stage, and Kokoro, is from this machine's limit, on one core.

The limit is the time to do the model's multiplications, or to read its weights and cache once,
whichever is longer. The rates are measured: one large float32 product, the int8 dot product in the
nearest cache, and a read of memory. For Piper and Kokoro, only the multiplications that their
Winograd and Fourier tiles leave are counted, in float32. The rates move by a tenth between runs,
and no weights count as cached, so a share can pass 100%.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
from llvmlite import ir

from omni_serve.kernels.code import I8, I32, LANES, POINTER, Array, Code, Variable
from omni_serve.kernels.convolution import Convolution
from omni_serve.kernels.convolution_chain import ConvolutionChain
from omni_serve.kernels.convolution_kernel import TiledKernel
from omni_serve.kernels.int8 import matmul
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.kernels.processor import aligned_zeros
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.loading.onnx.builder import GraphBuilder, float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.models.kokoro.decoder import KokoroDecoder
from omni_serve.models.kokoro.engine import FRAME_SAMPLES, SAMPLE_RATE, KokoroEngine
from omni_serve.models.kokoro.generator import KokoroGenerator
from omni_serve.models.kokoro.graph import KokoroGraph
from omni_serve.models.piper import voice
from omni_serve.models.piper.convolution import TILE
from omni_serve.models.piper.graph import VoiceGraph
from omni_serve.models.piper.talker import PiperTalkerModel
from omni_serve.models.piper.vocoder import PiperVocoder, PiperVocoderModel, SentenceDecoder
from scripts.bench.support.report import Report

SENTENCE = "After a week of steady rain the river had risen almost to the old stone bridge."
COLUMNS = "Takes", "Limit", "Share of the limit's speed"
CONTEXT = 80
"""The positions that each stream has behind it: the mean in `compare`'s thinker rows."""


def fastest(work: Callable[[], object], times: int = 20) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(times))


def row(report: Report, name: str, took: float, limit: float) -> None:
    cells = f"{1000 * took:.1f} ms", f"{1000 * limit:.1f} ms", f"{limit / took:.0%}"
    report.row(name, *cells, seconds=took, limit=limit)


def peak_flops(size: int = 1024) -> float:
    """The rate of one large float32 product with weights packed ahead of time."""
    builder = GraphBuilder()
    square = np.ones((size, size), np.float32)
    product = builder.op("MatMul", "x", builder.weight(square))
    session = open_session(builder.assemble([float_value_info("x")], [float_value_info(product)]))
    return 2 * size**3 / fastest(lambda: session.run(None, {"x": square}), 30)


def talker_flops(graph: VoiceGraph) -> float:
    """The convolutions' products for one phoneme, less those that Winograd's tiles save."""
    total = 0.0
    for node in graph.needed_for([graph.means, graph.durations]):
        if node.op_type == "Conv":
            made, read, width = graph.weights[node.input[1]].dims
            is_tiled = node.input[1].startswith("enc_p.")
            total += 2 * made * read * ((TILE + width - 1) / TILE if is_tiled else width)
    return total


def convolution_flops(work: Callable[[], object]) -> float:
    """The products that the compiled convolutions take for `work`."""
    run_chain = ConvolutionChain.apply
    with (
        patch.object(Convolution, "_run", autospec=True, side_effect=Convolution._run) as alone,
        patch.object(ConvolutionChain, "apply", autospec=True, side_effect=run_chain) as chained,
    ):
        work()
    runs = [call.args[:2] for call in alone.call_args_list]
    for call in chained.call_args_list:
        chain, inputs, *_ = call.args
        runs += [(step.convolution, inputs[chain.steps[0].source]) for step in chain.steps]
    flops = 0.0
    for convolution, x in runs:
        block = convolution.block
        products = block.tiling.taps
        if isinstance(block, TiledKernel):
            products = block.num_points / block.tile_rows
        flops += 2 * block.in_channels * block.out_channels * products * len(x)
    return flops


def piper(report: Report) -> None:
    files = voice.find(str(PiperVocoder.default_model), voice.DEFAULT)
    graph = VoiceGraph(files.graph)
    talker = PiperTalkerModel(files)
    ids = talker.phonemizer.sounds(SENTENCE, []).ids
    random = np.random.default_rng(0)
    sentence = talker.run(ids, random)
    frames = int(sentence["durations"].sum())

    def decode(vocoder: PiperVocoderModel) -> None:
        decoding = SentenceDecoder(vocoder, sentence, random)
        while not decoding.done:
            decoding.next(PiperVocoder.Args().chunk_frames)

    exact = partial(decode, PiperVocoderModel(files, float32=True))
    vocoder_flops = convolution_flops(exact)
    works: dict[str, tuple[Callable[[], object], float]] = {
        "Talker": (partial(talker.run, ids, random), len(ids) * talker_flops(graph)),
        "Vocoder in float32": (exact, vocoder_flops),
        "Vocoder": (partial(decode, PiperVocoderModel(files)), vocoder_flops),
    }
    peak = peak_flops()
    seconds = frames * talker.frame_seconds
    report.note(f"float32 products: {peak / 1e9:.0f} GFLOP/s", flops=peak)
    report.table("Piper", *COLUMNS)
    for name, (work, flops) in works.items():
        row(report, f"{name}, a second of audio", fastest(work) / seconds, flops / peak / seconds)


def kernel_seconds(write: Callable[[Array], list[Variable]], size: int) -> float:
    """`write` makes the code that reads so many bytes, and returns its sums."""
    code = Code(ir.Module(), "kernel", [POINTER])
    cpu = Int8Target.host()
    data = Array(code, code.function.args[0], I32)
    for n, total in enumerate(write(data)):
        data[n * LANES] = total.value  # or the work would be optimised away
    kernel = cpu.load(cpu.compile(code.finish()), "kernel", 1)
    memory = aligned_zeros(size)
    memory[:] = 1
    return fastest(lambda: kernel(memory.ctypes.data), 10)


def bytes_a_second(size: int = 1 << 29, streams: int = 4) -> float:
    """The rate of reading an array far larger than any cache, in several places at once."""

    def write(data: Array) -> list[Variable]:
        total = Variable(data.code.zeros(I32))
        part = size // 4 // streams
        for at in data.code.range(0, part, LANES):
            for n in range(streams):
                total.value += data.vector(at + n * part)
        return [total]

    return size / kernel_seconds(write, size)


def products_a_second(size: int = 1 << 14, times: int = 50_000) -> float:
    """The multiply-adds of the kernels' dot product alone, on numbers in the nearest cache."""
    cpu = Int8Target.host()
    tokens = 8 if "vnni" in cpu.dot_product else 2

    def write(data: Array) -> list[Variable]:
        sums = [Variable(data.code.zeros(I32)) for _ in range(tokens)]
        for _ in data.code.range(0, times):
            for at in data.code.range(0, size // 4, 4 * LANES):
                weights = [data.vector(at + n * LANES).bitcast(I8, 64) for n in range(4)]
                for token, total in enumerate(sums):
                    own = [data[at + 4 * token + n].splat().bitcast(I8, 64) for n in range(4)]
                    total.value = matmul.dot(cpu, total.value, weights, own, data[at + token])
        return sums

    return size * times * tokens / kernel_seconds(write, size)


def thinker(report: Report) -> None:
    """Reports each pass's time, its limit, and their ratio.

    The limit is the time to read the weights, keys and values once, or to multiply by the
    weights, whichever is longer.
    """
    folder = checkpoint_folder(CausalLM.default_model)
    checkpoint = CausalLMCheckpoint.read(folder)
    config = checkpoint.config
    decoder = checkpoint.load(max_threads=1)
    head_weights = checkpoint.vocab_size * config.hidden_size
    layer_weights = checkpoint.num_weights - head_weights
    position_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_dim * 2

    prompt = list(range(100, 100 + CONTEXT))
    caches = [decoder.new_cache() for _ in range(16)]
    for cache in caches:
        decoder.forward([DecoderInput(cache, prompt)])
    steps = [DecoderInput(cache, [7]) for cache in caches]
    passes = [
        ("A step of 1 stream", CONTEXT, steps[:1]),
        ("A step of 16 streams", CONTEXT, steps),
        (f"A prompt of {CONTEXT} tokens", 0, [DecoderInput(caches[0], prompt)]),
    ]

    def run_pass(start: int, batch: list[DecoderInput]) -> None:
        for item in batch:
            item.cache.truncate(start)
        decoder.forward(batch)

    bandwidth = bytes_a_second()
    rate = products_a_second()
    rates = f"memory: {bandwidth / 1e9:.1f} GB/s; int8 products: {2 * rate / 1e9:.0f} GOP/s"
    report.note(rates, bytes_a_second=bandwidth, int8_ops=2 * rate)
    report.table("Thinker", *COLUMNS)
    for name, start, batch in passes:
        reading = (checkpoint.num_weights + position_bytes * start * len(batch)) / bandwidth
        multiplying = sum(layer_weights * len(item.inputs) + head_weights for item in batch) / rate
        row(report, name, fastest(partial(run_pass, start, batch)), max(reading, multiplying))


def kokoro(report: Report) -> None:
    """Both halves in float32, on random features. The limit counts the tiles' products alone."""
    graph = KokoroGraph(hub.fetch(KokoroEngine.default_model, "onnx/model.onnx"))
    decoder = KokoroDecoder(graph, True)
    generator = KokoroGenerator(graph, True)
    frames = 160
    random = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, dtype=np.float32)

    style = draw(256) / 10
    works: dict[str, Callable[[], object]] = {
        "Decoder": partial(decoder, draw(frames, 514), draw(frames, 64), style, 1),
        "Generator": partial(
            generator, draw(frames, 2, 512), draw(frames, FRAME_SAMPLES), style, {}
        ),
    }
    peak = peak_flops()
    seconds = frames * FRAME_SAMPLES / SAMPLE_RATE
    report.table("Kokoro", *COLUMNS)
    for name, work in works.items():
        flops = convolution_flops(work)
        row(
            report, f"{name}, a second of audio", fastest(work, 5) / seconds, flops / peak / seconds
        )


def run(args: argparse.Namespace, report: Report) -> None:
    thinker(report)
    piper(report)
    kokoro(report)
