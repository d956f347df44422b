"""The Engine protocol, stage-input processors, and the names of the built-in engines."""

from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.engines.processor import Context, processor

__all__ = ["Abilities", "Context", "Engine", "Job", "Output", "Setup", "processor"]

BUILT_IN = {
    "transformers": "omni_serve.engines.causal_lm:CausalLM",
    "openai": "omni_serve.engines.remote.engine:Remote",
    "vllm": "omni_serve.engines.vllm.engine:Vllm",
    "vllm.qwen3-omni": "omni_serve.engines.vllm.qwen3_omni:Thinker",
    "whisper": "omni_serve.engines.whisper.engine:Whisper",
    "kokoro.talker": "omni_serve.engines.kokoro.talker:Talker",
    "kokoro.vocoder": "omni_serve.engines.kokoro.vocoder:Vocoder",
    "piper.talker": "omni_serve.engines.piper.talker:Talker",
    "piper.vocoder": "omni_serve.engines.piper.vocoder:Vocoder",
    "qwen3-omni.thinker": "omni_serve.engines.qwen.thinker:Qwen3Thinker",
    "qwen3-omni.talker": "omni_serve.engines.qwen.talker:Qwen3Talker",
    "qwen3-omni.vocoder": "omni_serve.engines.qwen.vocoder:Qwen3Vocoder",
    "qwen2.5-omni.thinker": "omni_serve.engines.qwen.thinker:Qwen25Thinker",
    "qwen2.5-omni.talker": "omni_serve.engines.qwen.talker:Qwen25Talker",
    "qwen2.5-omni.vocoder": "omni_serve.engines.qwen.vocoder:Qwen25Vocoder",
}
