"""The trial of the `transformers` engine, on a random dense model and a random one with experts."""

import asyncio
import time
from pathlib import Path

import torch
import transformers
import yaml
from tokenizers import pre_tokenizers

from omni_serve import AsyncOmni
from scripts.gpu.trial import PATIENCE_SECONDS, Trial

VOCAB_SIZE = 256
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEFAULT_THINKER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
"""The sizes of SmolLM2-135M."""
PROMPTS = [
    [(7 * index + length) % VOCAB_SIZE for index in range(length)]
    for length in (1, 30, 4, 300, 9, 2, 41, 12)
]
REPLY_TOKENS = 12
MIN_SHARE_LIKELY = 0.9
"""In 16 bits, so many of the tokens must be among the three that float32 finds likeliest."""


def write(folder: Path, model_type: str, **sizes: float) -> transformers.PreTrainedModel:
    """Write a random model that has a token for each byte, and never ends a reply."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {char: index for index, char in enumerate(alphabet)}
    transformers.Qwen2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 2048, **special, **sizes}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


async def reply(omni: AsyncOmni, prompt: list[int], **sampling: float) -> list[int]:
    stream = omni.stream({"prompt_token_ids": prompt}, sampling=sampling, seed=0)
    return (await asyncio.wait_for(stream.result(), PATIENCE_SECONDS)).token_ids


async def greedy_replies(omni: AsyncOmni) -> list[list[int]]:
    replies = [reply(omni, prompt, temperature=0, max_tokens=REPLY_TOKENS) for prompt in PROMPTS]
    return await asyncio.gather(*replies)


@torch.inference_mode()
def ranks(model: transformers.PreTrainedModel, prompt: list[int], tokens: list[int]) -> list[int]:
    """For each token of a reply, how many others transformers finds likelier in its place."""
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    chosen = logits.gather(1, torch.tensor(tokens)[:, None])
    return (logits > chosen).sum(1).tolist()


async def run(trial: Trial) -> None:
    config = trial.folder / "thinker.yaml"
    stage = {"engine": "transformers", "output": "text", "max_batch_size": 16}
    config.write_text(yaml.safe_dump({"stages": {"thinker": stage}}))
    folder = trial.folder / "experts"
    model = write(folder, "qwen3_moe", **TINY, **EXPERTS)

    title = "Graphs equal transformers in float32"
    with trial.attempt(title):
        graphs = {"thinker.engine_args.graphs": True}
        async with trial.pipeline(config, folder, graphs, exact=True) as omni:
            replies = await greedy_replies(omni)
        found = [ranks(model, *pair) for pair in zip(PROMPTS, replies, strict=True)]
        trial.check_agreement(title, found.count([0] * REPLY_TOKENS), len(PROMPTS))

    title = "The default dtype stays near float32"
    with trial.attempt(title):
        async with trial.pipeline(config, folder, {}) as omni:
            replies = await greedy_replies(omni)
            if trial.tiny:
                await _time_tokens(trial, omni)
        pairs = zip(PROMPTS, replies, strict=True)
        num_likely = sum(rank < 3 for pair in pairs for rank in ranks(model, *pair))
        num_tokens = REPLY_TOKENS * len(PROMPTS)
        passed = num_likely >= MIN_SHARE_LIKELY * num_tokens
        trial.check(title, passed, f"{num_likely} of {num_tokens} tokens are likely")

    if not trial.tiny:
        folder = trial.folder / "dense"
        write(folder, "llama", **DEFAULT_THINKER)
        async with trial.pipeline(config, folder, {}) as omni:
            await _time_tokens(trial, omni)


async def _time_tokens(trial: Trial, omni: AsyncOmni) -> None:
    max_tokens = 4 if trial.tiny else 200
    await reply(omni, PROMPTS[1], temperature=0.7, max_tokens=2)
    for count in (1, 16):
        started = time.perf_counter()
        streams = [
            reply(omni, PROMPTS[1], temperature=0.7, max_tokens=max_tokens) for _ in range(count)
        ]
        num_tokens = sum(map(len, await asyncio.gather(*streams)))
        rate = num_tokens / (time.perf_counter() - started)
        trial.figure(f"Tokens a second, {count} at once", f"{rate:.0f}")
