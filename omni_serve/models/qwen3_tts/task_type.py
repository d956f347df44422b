"""The rules for `task_type`, a request field that names one of Qwen3-TTS's kinds of checkpoint.

The field is optional and changes no audio: it only states what the other fields must add up to.
The client checks it, so this module imports no torch.
"""

from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.voices.registry import ResolvedVoice
from omni_serve.voices.request import TaskType


def check_task_type(task_type: TaskType | None, voice: ResolvedVoice, model: Abilities) -> None:
    """Refuse a `task_type` that does not fit the request's voice, or the model that speaks it."""
    is_cloned = voice.kind == "recording"
    if task_type == "Base" and not is_cloned:
        raise _refusal("Base needs ref_audio, or a stored recording as the voice")
    if task_type == "VoiceDesign":
        if not model.needs_voice or not voice.value.description:
            raise _refusal("VoiceDesign needs instructions, and a VoiceDesign model")
        if is_cloned:
            raise _refusal("VoiceDesign takes no ref_audio")
    # A voice that has a name of its own, such as a stored one, counts as a preset.
    if task_type == "CustomVoice" and model.needs_voice and not voice.label:
        raise _refusal("CustomVoice needs a model with preset voices")


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"task_type: {cause}", "task_type")
