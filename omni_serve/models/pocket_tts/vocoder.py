"""The Pocket TTS vocoder, which streams the decoder of the model's codec."""

from typing import TYPE_CHECKING

from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
from omni_serve.models.pocket_tts.talker import DEFAULT_MODEL

if TYPE_CHECKING:
    from omni_serve.generation.codec.decoder import StreamingDecoder


class PocketVocoder(CodecVocoder):
    """Its `codes` are the talker's latents."""

    default_model = DEFAULT_MODEL

    def load_decoder(self) -> "StreamingDecoder":
        from omni_serve.generation.torch.placement import Placement
        from omni_serve.models.pocket_tts.codec import load_decoder
        from omni_serve.models.pocket_tts.weights import LayerReader

        checkpoint = PocketCheckpoint.read(self.setup.stage.model or DEFAULT_MODEL)
        reader = LayerReader(checkpoint.fetch_weights().path)
        placement = Placement.of(self.setup.stage)
        placement.enter()
        decoder = load_decoder(checkpoint.config.mimi, reader)
        return decoder.to(placement.devices[0], placement.dtype)
