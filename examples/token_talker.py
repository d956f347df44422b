"""Trains a tiny Llama to write two sentences as Mimi's codes, for token_talker.yaml to serve.

It takes seconds, because the model only learns them by heart: it can say nothing else. A real codec
language model differs in its size and its data, and is served in the same way.

    python examples/token_talker.py
"""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, MimiModel, PreTrainedTokenizerFast

from omni_serve import Omni

SENTENCES = ["We walked along the river yesterday.", "Please close the kitchen window."]

# The layout of the tokens, which token_talker.yaml repeats.
CONTROL_TOKENS = ["<pad>", "<text>", "<speech>", "<end>"]
TEXT_ID, SPEECH_ID, END_ID = 1, 2, 3
FIRST_CODE_ID = 300
CODEBOOK_SIZE = 2048
NUM_SLOTS = 8


def byte_tokenizer():
    tokens = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@torch.no_grad()
def encode(mimi, samples):
    """From audio at 24 kHz to `[frames, slots]` codes."""
    audio = torch.tensor(np.asarray(samples, np.float32))[None, None]
    return mimi.encode(audio, num_quantizers=NUM_SLOTS).audio_codes[0].T


def loss_of(model, prompt, codes):
    """As in serving, each token competes only with its slot's codes and the end."""
    ids = FIRST_CODE_ID + CODEBOOK_SIZE * torch.arange(NUM_SLOTS) + codes
    tokens = torch.cat([torch.tensor(prompt), ids.flatten()])
    states = model.model(tokens[None]).last_hidden_state[0, len(prompt) - 1 :]
    # After the last frame, slot 0 has the end, which comes after its codes here.
    ignored = torch.full((1, NUM_SLOTS), -100)
    targets = torch.cat([codes, ignored])
    targets[-1, 0] = CODEBOOK_SIZE
    states = torch.nn.functional.pad(states, (0, 0, 0, NUM_SLOTS - 1)).unflatten(0, targets.shape)

    head = model.lm_head.weight
    slot_heads = head[FIRST_CODE_ID:].unflatten(0, (NUM_SLOTS, CODEBOOK_SIZE))
    code_logits = torch.einsum("fsh,sch->fsc", states, slot_heads)
    logits = torch.cat([code_logits, states @ head[END_ID, :, None]], 2)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(codes_of_sentence, folder):
    """Save a model and its tokenizer that have learnt each sentence's codes."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    config = LlamaConfig(
        vocab_size=FIRST_CODE_ID + NUM_SLOTS * CODEBOOK_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=1024,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, betas=(0.9, 0.95), fused=True)
    for _ in range(500):
        losses = []
        for sentence, codes in codes_of_sentence.items():
            prompt = [TEXT_ID, *tokenizer.encode(sentence), SPEECH_ID]
            losses.append(loss_of(model, prompt, codes))
        if max(losses) < 0.001:
            break
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The model is so small that more would mostly wait for each other.
    with Omni(overrides={"thinker": None, "talker.input.from": None}) as piper:
        recordings = list(piper.generate(SENTENCES, verbatim=True, seed=0))
    mimi = MimiModel.from_pretrained("kyutai/mimi")
    codes = {recording.text: encode(mimi, recording.audio) for recording in recordings}
    train(codes, Path(__file__).with_name("token_talker_model"))
