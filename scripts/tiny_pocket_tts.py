"""Writes a Pocket TTS model with random weights, in the shapes and files of a released one.

The `pocket-tts` package builds the model and exports its presets, so the files are in its makers'
own format, and that package can load them too.
"""

import io
import string
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import yaml
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

if TYPE_CHECKING:
    from pocket_tts import TTSModel

SENTENCES = Path(__file__).parent / "bench" / "support" / "sentences.txt"
_VOCAB_SIZE = 4000
_SAMPLE_RATE = 24_000


def write(
    folder: Path,
    name: str = "english_2m_2026-10",
    presets: Sequence[str] = ("alba", "marius"),
    preset_seconds: float = 1.0,
    ends: bool = True,
) -> "TTSModel":
    """Write `english.yaml` and its files, and return the package's model of them.

    With `ends`, each piece ends as soon as it may. Otherwise each runs to its limit.
    """
    from pocket_tts import TTSModel, export_model_state
    from pocket_tts.utils.config import CONFIGS_DIR

    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    config = yaml.safe_load((CONFIGS_DIR / f"{name}.yaml").read_text(encoding="utf-8"))
    del config["weights_path"], config["weights_path_without_voice_cloning"]
    table = config["flow_lm"]["lookup_table"]
    table["tokenizer_path"] = str(_write_tokenizer(folder, table["tokenizer"]))
    config_path = folder / "english.yaml"
    config_path.write_text(yaml.safe_dump(config))

    torch.manual_seed(0)
    model = TTSModel.load_model(config=config_path).eval().requires_grad_(False)
    _randomize(model)
    model.flow_lm.out_eos.bias.fill_(model.eos_threshold + (10 if ends else -10))
    config["weights_path"] = str(folder / "model.safetensors")
    save_file(model.state_dict(), config["weights_path"])
    config_path.write_text(yaml.safe_dump(config))

    (folder / "embeddings").mkdir()
    for seed, preset in enumerate(presets):
        state = model.get_state_for_audio_prompt(torch.from_numpy(hum(seed, preset_seconds))[None])
        export_model_state(state, folder / "embeddings" / f"{preset}.safetensors")
    return model


def hum(seed: int, seconds: float) -> np.ndarray:
    """Samples with a voice's pitch and the rhythm of syllables, which differ with the seed."""
    generator = np.random.default_rng(seed)
    time = np.arange(round(seconds * _SAMPLE_RATE)) / _SAMPLE_RATE
    sawtooth = generator.uniform(90, 240) * time % 1 - 0.5
    breath = generator.normal(0, 0.05, len(time))
    return ((sawtooth + breath) * np.sin(4 * np.pi * time) ** 2).astype(np.float32)


def _randomize(model: "TTSModel") -> None:
    """Give values to what starts as zeros, ones or nearly nothing, and so would hide a mistake."""
    for name, tensor in model.state_dict().items():
        if name.endswith((".scale", "emb_std")):
            tensor.uniform_(0.3, 1.0)
        elif name.endswith(("speaker_proj_weight", "emb_mean")):
            tensor.normal_(0, 0.3)
        elif "norm" in name or "in_ln" in name or name.endswith(".alpha"):
            tensor += 0.1 * torch.randn_like(tensor)
        elif name.startswith("mimi.") and tensor.ndim == 3:
            tensor *= 2  # By default a signal fades on its way through, and the biases remain.
    model.mimi.decoder.model[-1].conv.weight.mul_(0.05)


def _write_tokenizer(folder: Path, kind: str) -> Path:
    """Both kinds have the same pieces, learnt from some sentences and from made-up words."""
    generator = np.random.default_rng(0)
    made_up = ["".join(word) for word in generator.choice(list(string.ascii_lowercase), (900, 6))]
    lines = [*SENTENCES.read_text().splitlines(), *made_up, " ".join(string.printable.split())]
    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=proto,
        model_type="bpe",
        vocab_size=_VOCAB_SIZE,
        character_coverage=1.0,
        user_defined_symbols=[*".!?,;:", "..."],
        num_threads=1,
        minloglevel=2,
    )
    if kind == "sentencepiece":
        path = folder / "tokenizer.model"
        path.write_bytes(proto.getvalue())
        return path

    processor = SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [(processor.id_to_piece(id), -1.0) for id in range(_VOCAB_SIZE)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=processor.unk_id()))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    path = folder / "tokenizer.json"
    tokenizer.save(str(path))
    return path
