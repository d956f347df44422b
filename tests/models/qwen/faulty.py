"""Thinkers that fail one request, chosen by its id, in the ways that real ones have."""

from omni_serve.models.qwen.thinker import Qwen3Thinker, Qwen25Thinker


class Faults:
    def more_fields(self, id, sampled):
        fields = super().more_fields(id, sampled)
        return {**fields, "tts_bos_embed": None} if id == "forgotten" else fields

    def step(self, ids):
        import torch

        output = super().step(ids)
        if "too-large" in ids:
            raise torch.OutOfMemoryError("out of memory")
        return output


class Qwen3(Faults, Qwen3Thinker):
    pass


class Qwen25(Faults, Qwen25Thinker):
    pass
