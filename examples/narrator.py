"""An example of a speech model with word timings. It runs Piper through piper-tts's own API."""

from typing import TYPE_CHECKING

import numpy as np

from omni_serve.engines import Abilities, ChunkEngine, Task
from omni_serve.errors import ConfigError
from omni_serve.payload import Payload, per_request

if TYPE_CHECKING:
    from piper import PiperVoice

VOICES = {
    "linda": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}


class Narrator(ChunkEngine):
    inputs = ("words", "pause")
    outputs = {"audio": per_request(), "sample_rate": per_request(), "words": per_request()}
    settings = frozenset()
    abilities = Abilities(voices=tuple(VOICES))
    default_voice = "linda"
    device = "cpu"
    resume = "marks"  # The model draws noise that we cannot seed, so a replay would differ.

    def load_voice(self, name: str) -> "PiperVoice":
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        if name not in VOICES:
            raise ConfigError(f"the narrator has no voice {name!r}, only {', '.join(VOICES)}")
        graph = hf_hub_download("rhasspy/piper-voices", VOICES[name])
        config = hf_hub_download("rhasspy/piper-voices", f"{VOICES[name]}.json")
        return PiperVoice.load(graph, config, include_alignments=True)

    def process(self, payload: Payload, task: Task) -> Payload:
        voice = task.voice
        sample_rate = voice.config.sample_rate

        # Note which of the sentence's phonemes belong to each written word.
        phonemes: list[str] = []
        spans = []
        for written, spoken in payload["words"]:
            start = len(phonemes)
            for part in voice.phonemize(spoken):
                phonemes += [phoneme for phoneme in part if phoneme in voice.config.phoneme_id_map]
            if written:
                spans.append((written, start, len(phonemes)))
            phonemes.append(" ")

        audio = np.zeros(0, np.float32)
        words = []
        if phonemes:  # An input may be only a pause.
            ids = voice.phonemes_to_ids(phonemes[:-1])
            audio, samples_per_id = voice.phoneme_ids_to_audio(ids, include_alignments=True)
            # The ids are a start mark and the phonemes, each followed by a pad.
            times = (np.cumsum(samples_per_id)[1::2] / sample_rate).tolist()
            words = [[written, times[start], times[end]] for written, start, end in spans]

        pause_samples = round(payload["pause"] * sample_rate)
        audio = np.pad(audio, (0, pause_samples))
        return {"audio": audio, "sample_rate": sample_rate, "words": words}
