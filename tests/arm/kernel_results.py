"""Runs the kernels on fixed inputs, and saves the results in the .npz file that is named.

test_kernels.py runs this program on each machine, with the folder of a checkpoint. It imports
neither pytest nor torch, which the ARM machines may lack.
"""

import sys

import numpy as np

from omni_serve.kernels.convolution import Convolution
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.decoder import DecoderInput
from omni_serve.kernels.tiles import Direct, Fourier, Winograd

CHANNELS = 64
PROMPT = range(1, 20)


def decoder_results(folder):
    """A prompt and a lone token take different paths through the products and the attention."""
    decoder = CausalLMCheckpoint.read(folder).load(max_threads=2)
    together = DecoderInput(decoder.new_cache(), PROMPT, num_outputs=len(PROMPT))
    cache = decoder.new_cache()
    alone = [decoder.forward([DecoderInput(cache, [token])]).logits[0] for token in PROMPT]
    return {"logits_together": decoder.forward([together], threads=2).logits, "logits_alone": alone}


def convolution_results():
    """Each tiling and each activation is used once."""
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    layers = {
        "snake": (Fourier(16, 7), {"alpha": draw(CHANNELS), "dilation": 3}),
        "leaky_relu": (Winograd(8, 3), {"slope": 0.1}),
        "gate": (Direct(1), {"gated": True}),
        "elu": (Direct(3), {"elu": True}),
    }
    results = {}
    for name, (tiling, options) in layers.items():
        weights = draw(CHANNELS, CHANNELS, tiling.taps) / 20
        convolve = Convolution(weights, draw(CHANNELS), tiling, pad=2, **options)
        signal = convolve(draw(100, convolve.block.x_channels), threads=2)
        results[name] = np.vstack(signal)
    return results


if __name__ == "__main__":
    folder, path = sys.argv[1:]
    products = Int8Target.host().dot_product
    np.savez(path, products=products, **decoder_results(folder), **convolution_results())
