"""The Engine protocol, stage-input processors, and the names of the built-in engines."""

from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.engines.chunk import ChunkEngine, Task
from omni_serve.engines.processor import Context, processor

__all__ = [
    "Abilities",
    "ChunkEngine",
    "Context",
    "Engine",
    "Job",
    "Output",
    "Setup",
    "Task",
    "processor",
]

BUILT_IN = {
    "transformers": "omni_serve.models.causal_lm.engine:CausalLM",
    "openai": "omni_serve.models.remote.engine:Remote",
    "vllm": "omni_serve.models.vllm.engine:Vllm",
    "vllm.qwen3-omni": "omni_serve.models.qwen.vllm_thinker:VllmQwen3Thinker",
    "whisper": "omni_serve.models.whisper.engine:Whisper",
    "codec-lm.talker": "omni_serve.models.codec_lm.talker:CodecLMTalker",
    "codec.vocoder": "omni_serve.models.codec_lm.vocoder:AnyCodecVocoder",
    "kokoro.talker": "omni_serve.models.kokoro.talker:KokoroTalker",
    "kokoro.vocoder": "omni_serve.models.kokoro.vocoder:KokoroVocoder",
    "piper.talker": "omni_serve.models.piper.talker:PiperTalker",
    "piper.vocoder": "omni_serve.models.piper.vocoder:PiperVocoder",
    "pocket-tts.talker": "omni_serve.models.pocket_tts.talker:PocketTalker",
    "pocket-tts.vocoder": "omni_serve.models.pocket_tts.vocoder:PocketVocoder",
    "qwen3-omni.thinker": "omni_serve.models.qwen.thinker:Qwen3Thinker",
    "qwen3-omni.talker": "omni_serve.models.qwen.talker:Qwen3Talker",
    "qwen3-omni.vocoder": "omni_serve.models.qwen.vocoder:Qwen3Vocoder",
    "qwen3-tts.talker": "omni_serve.models.qwen3_tts.talker:Qwen3TTSTalker",
    "qwen3-tts.vocoder": "omni_serve.models.qwen3_tts.vocoder:Qwen3TTSVocoder",
    "qwen2.5-omni.thinker": "omni_serve.models.qwen.thinker:Qwen25Thinker",
    "qwen2.5-omni.talker": "omni_serve.models.qwen.talker:Qwen25Talker",
    "qwen2.5-omni.vocoder": "omni_serve.models.qwen.vocoder:Qwen25Vocoder",
}
"""The engines that a pipeline can name without a module. Each is imported only when it is used."""
