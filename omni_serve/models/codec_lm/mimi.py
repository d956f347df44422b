"""The decoder of transformers' Mimi as an exact stream, built from the streaming parts."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers.models.mimi import modeling_mimi as mimi

from omni_serve.generation.codec.decoder import StreamingDecoder
from omni_serve.generation.codec.layers import (
    CodebookEmbedding,
    Residual,
    StreamingConv1d,
    StreamingConvTranspose1d,
    StreamingSequential,
    transformer_layers,
)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def streaming_mimi(model: mimi.MimiModel) -> StreamingDecoder:
    """A frame has a code for every codebook. `codebook_size` stands for one that is left out."""
    config = model.config
    embedding = CodebookEmbedding(_embedding_tables(model.quantizer))
    return StreamingDecoder(
        StreamingSequential(embedding, *latent_layers(model)),
        StreamingSequential(*sample_layers(model)),
        sample_rate=config.sampling_rate,
        frame_size=config.num_quantizers,
        codebook_size=config.codebook_size + 1,
    )


def latent_layers(model: mimi.MimiModel) -> list[nn.Module]:
    """The upsampling and the transformer."""
    upsample = [module for name, module in model.named_modules() if name.endswith("upsample")]
    transformer = decoding_module(model, mimi.MimiTransformerModel)
    return [*map(_streaming, upsample), *transformer_layers(transformer)]


def sample_layers(model: mimi.MimiModel) -> list[nn.Module]:
    """The convolutions that make the samples."""
    return [_streaming(layer) for layer in decoding_module(model, mimi.MimiDecoder).layers]


def decoding_module(model: mimi.MimiModel, kind: type[ModuleT]) -> ModuleT:
    """The decoder's module of this kind, which versions of transformers keep in other places."""
    for name, module in model.named_modules():
        if isinstance(module, kind) and not name.startswith("encoder"):
            return module
    raise ValueError(f"the model has no {kind.__name__} to decode with")


def _streaming(layer: nn.Module) -> nn.Module:
    if isinstance(layer, mimi.MimiConv1d):
        return StreamingConv1d(layer.conv)
    if isinstance(layer, mimi.MimiConvTranspose1d):
        return StreamingConvTranspose1d(layer.conv)
    if isinstance(layer, mimi.MimiResnetBlock):
        return Residual(*map(_streaming, layer.block))
    return layer


def _embedding_tables(quantizer: mimi.MimiSplitResidualVectorQuantizer) -> Tensor:
    """Each codebook's embeddings, and a last row of zeros for a frame that leaves it out.

    Frames with any number of codebooks thus have one shape, and can share a pass.
    """
    tables = []
    for group in (
        quantizer.semantic_residual_vector_quantizer,
        quantizer.acoustic_residual_vector_quantizer,
    ):
        for layer in group.layers:
            table = layer.codebook.embed
            if group.output_proj is not None:  # It is linear, so it can come before the sum.
                table = table @ group.output_proj.weight[:, :, 0].T
            tables.append(nn.functional.pad(table, (0, 0, 0, 1)))
    return torch.stack(tables)
