"""A speech model of one's own, with word timings: a Piper voice, through piper-tts's own API."""

import numpy as np

from omni_serve.engines import Abilities, ChunkEngine, Task
from omni_serve.errors import ConfigError
from omni_serve.payload import Payload, per_request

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
    resume = "marks"  # the model draws noise that we cannot seed, so a replay would differ

    def load_voice(self, name: str) -> object:
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        if name not in VOICES:
            raise ConfigError(f"the narrator has no voice {name!r}, only {', '.join(VOICES)}")
        files = [hf_hub_download("rhasspy/piper-voices", VOICES[name] + e) for e in ("", ".json")]
        return PiperVoice.load(*files, include_alignments=True)

    def process(self, payload: Payload, task: Task) -> Payload:
        voice, rate = task.voice, task.voice.config.sample_rate
        phonemes, spans = [], []
        for written, spoken in payload["words"]:
            sounds = [sound for part in voice.phonemize(spoken) for sound in part]
            start = len(phonemes)
            phonemes += [sound for sound in sounds if sound in voice.config.phoneme_id_map]
            spans.append((written, start, len(phonemes)))
            phonemes.append(" ")
        audio, words = np.zeros(0, np.float32), []
        if phonemes:  # a piece may be only a pause
            ids = voice.phonemes_to_ids(phonemes[:-1])
            audio, samples = voice.phoneme_ids_to_audio(ids, include_alignments=True)
            # The ids are a start mark and the phonemes, each followed by a pad.
            times = (np.cumsum(samples)[1::2] / rate).tolist()
            words = [[written, times[a], times[b]] for written, a, b in spans if written]
        audio = np.pad(audio, (0, round(payload["pause"] * rate)))
        return {"audio": audio, "sample_rate": rate, "words": words}
