"""The trial of Whisper, on random weights."""

import asyncio
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
import yaml
from tokenizers import pre_tokenizers

from omni_serve.config.schema import Stage
from omni_serve.generation.torch.placement import Placement
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.model import MEL_PEAK, DecoderCall, DecoderState
from omni_serve.models.whisper.pauses import RATE
from omni_serve.models.whisper.torch_model import TorchWhisper
from scripts.gpu.trial import PATIENCE_SECONDS, Trial

CONTROL_TOKENS = (
    *("endoftext", "startoftranscript", "en", "de", "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)
"""These follow the text's tokens in Whisper's order, and the timestamps follow them."""
NUM_TIMESTAMPS = 1501
SPEECH = Path(__file__).parents[2] / "tests/french.ogg"
"""The stage gives the model only what it takes for speech."""
MAX_RELATIVE_ERRORS = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.1}


def write(folder: Path, tiny: bool) -> transformers.WhisperForConditionalGeneration:
    """Write a random model. Unless it is tiny, its layers have whisper-base's sizes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    controls = [f"<|{name}|>" for name in CONTROL_TOKENS]
    ids = {token: index for index, token in enumerate([*alphabet, *controls])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[])
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.save_pretrained(folder)

    width = 64 if tiny else 512
    sizes = {"layers": 2 if tiny else 6, "attention_heads": width // 64, "ffn_dim": 4 * width}
    config = transformers.WhisperConfig(
        d_model=width,
        vocab_size=len(ids) + NUM_TIMESTAMPS,
        max_target_positions=48,  # Random weights never end a text, and this bounds it.
        init_std=width**-0.5,
        begin_suppress_tokens=None,
        decoder_start_token_id=ids["<|startoftranscript|>"],
        **{f"{name}_token_id": ids["<|endoftext|>"] for name in ("bos", "eos", "pad")},
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    lang_to_id = {token: ids[token] for token in ("<|en|>", "<|de|>")}
    model.generation_config = transformers.GenerationConfig(lang_to_id=lang_to_id)
    model.save_pretrained(folder)
    return model


def sound(seconds: float) -> np.ndarray:
    """A rising tone with the rhythm of syllables."""
    times = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    return (np.sin(900 * times**2) * np.sin(9 * times) / 3 + noise).astype(np.float32)


async def run(trial: Trial) -> None:
    folder = trial.folder / "whisper"
    model = write(folder, trial.tiny)
    for dtype in ("float32", "auto"):
        title = f"With dtype {dtype}, the logits are those of transformers"
        with trial.attempt(title):
            stage = Stage(engine="whisper", devices=trial.device, dtype=dtype)
            placement = Placement.of(stage, float16_is_safe=True)
            error = _error_of_logits(model, placement, folder)
            found = f"a relative error of {error:.1e} in {placement.dtype_name}"
            trial.check(title, error < MAX_RELATIVE_ERRORS[placement.dtype], found)

    if not trial.lacks("silero_vad", "A batch is transcribed"):
        await _transcribe(trial, folder)


async def _transcribe(trial: Trial, folder: Path) -> None:
    config = trial.folder / "listener.yaml"
    stage = {"engine": "whisper", "output": "transcript", "max_batch_size": 8}
    config.write_text(yaml.safe_dump({"stages": {"listener": stage}}))
    count = 2 if trial.tiny else 8
    async with trial.pipeline(config, folder, {}) as omni:
        started = time.perf_counter()
        requests = [omni.transcribe(SPEECH.read_bytes(), words=True) for _ in range(count)]
        transcripts = await asyncio.wait_for(asyncio.gather(*requests), PATIENCE_SECONDS)
        wall = time.perf_counter() - started
    # What random weights write is mostly thrown away as nonsense, so only its extent is known.
    seconds = sum(transcript.seconds for transcript in transcripts)
    expected = count * soundfile.info(SPEECH).duration
    found = f"{seconds:.1f} of {expected:.1f} s"
    trial.check("A batch is transcribed", abs(seconds - expected) < 0.1 * count, found)
    trial.figure(f"Seconds of audio a second, {count} at once", f"{seconds / wall:.0f}")


@torch.inference_mode()
def _error_of_logits(
    model: transformers.WhisperForConditionalGeneration, placement: Placement, folder: Path
) -> float:
    """Compare our backend on the device with transformers' own pass, in float32 on the CPU.

    A short window shares the batch, and the cross-attention is kept as for words' times.
    """
    samples = sound(30)
    tokens = list(range(5, 25))
    extractor = transformers.WhisperFeatureExtractor()
    mel = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    mel = mel - mel.max() + (MEL_PEAK + 4) / 4
    expected = model(mel, decoder_input_ids=torch.tensor([tokens])).logits[0, -1].numpy()

    backend = TorchWhisper(WhisperCheckpoint.read(str(folder)), placement, torch.get_num_threads())
    backend.precompute_padding()
    windows = [backend.make_window(samples, backend.max_rows), backend.make_window(sound(2), 140)]
    while not windows[0].done:
        backend.encode(windows)
    states: list[DecoderState] = [DecoderState(window, cross_attention=[]) for window in windows]
    backend.decode([DecoderCall(state, tokens[:-1]) for state in states])
    whole, short = backend.decode([DecoderCall(state, tokens[-1:]) for state in states])
    if not np.isfinite(short).all():
        return np.inf
    return float(np.std(whole - expected) / np.std(expected))
