"""The protocol's beta names. They are refused, since such a client awaits beta events too."""

from typing import Any

from omni_serve.errors import InvalidRequest

_BOTH = {
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "output_audio_format": "audio.output.format",
    "max_response_output_tokens": "max_output_tokens",
}
_MOVED = {
    "response": _BOTH,
    "session": {
        **_BOTH,
        "speed": "audio.output.speed",
        "input_audio_format": "audio.input.format",
        "input_audio_transcription": "audio.input.transcription",
        "input_audio_noise_reduction": "audio.input.noise_reduction",
        "turn_detection": "audio.input.turn_detection",
    },
}
_ADVICE = "this server speaks the current Realtime protocol, not its beta"


def refuse_beta(event: dict[str, Any]) -> None:
    """One error names the new place of every beta field in the event."""
    if event.get("type") == "transcription_session.update":
        message = f'{_ADVICE}: send session.update with session.type "transcription"'
        raise InvalidRequest(message, "type")
    for where, moved in _MOVED.items():
        if not isinstance(given := event.get(where), dict):
            continue
        # A null turn_detection is a setting. Any other null is a field that was not set.
        names = [
            name
            for name in moved
            if given.get(name) is not None or (name == "turn_detection" and name in given)
        ]
        if names:
            places = "; ".join(f"{where}.{name} is now {where}.{moved[name]}" for name in names)
            raise InvalidRequest(f"{_ADVICE}: {places}", f"{where}.{names[0]}")
