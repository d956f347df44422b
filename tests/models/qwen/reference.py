"""Prompts with media, and what transformers' own generate() makes of them.

To make the two comparable:

- Set `temperature: 0` on the thinker and the talker, which makes Qwen3-Omni's code predictor greedy
  too. When sampling, the distributions are the same but the random numbers are not torch's.
- Beyond 300 frames, Qwen3-Omni's generate() loses 555 samples at each seam of its chunked decode.
  Compare with `code2wav(codes)`.
- Given an unpadded prompt, Qwen2.5-Omni's generate() in transformers 5.27 omits the talker's start
  tokens and media positions, so add one padding token on the left. In 5.17 either way is right.
"""

import io
import json
from dataclasses import dataclass
from unittest import mock

import av
import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

from omni_serve.pipeline.loader import load_pipeline

TEXT_TOKENS, TALKER_TOKENS, PICTURE_TOKENS = 12, 15, 9


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def image(height, width):
    file = io.BytesIO()
    Image.fromarray(pixels(height, width)).save(file, "png")
    return {"type": "image", "data": file.getvalue()}


def audio(seconds):
    file = io.BytesIO()
    noise = np.random.default_rng(0).normal(0, 0.1, int(16_000 * seconds))
    soundfile.write(file, noise, 16_000, "FLOAT", format="wav")
    return {"type": "audio", "data": file.getvalue()}


def video(frames, rate=2):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate, width=96, height=64, pix_fmt="bgr0")
        for frame in pixels(frames, 64, 96):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return {"type": "video", "data": file.getvalue()}


def user(*parts):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": parts}


SYSTEM = {"role": "system", "content": "Be brief."}
CASES = [
    ([SYSTEM, user("Hello there")], "ethan"),
    ([SYSTEM, user(image(64, 96), "and", image(130, 70), "differ how?")], "chelsie"),
    ([SYSTEM, user(audio(1.3), "Who speaks?")], "ethan"),
    ([SYSTEM, user("Hi"), {"role": "assistant", "content": "Yes?"}, user("Why?")], "chelsie"),
    ([SYSTEM, user(video(5), "What happens?")], "ethan"),
    ([SYSTEM, user("A rather longer prompt, that is read in several pieces.")], "chelsie"),
    (
        [SYSTEM, user(video(2)), {"role": "assistant", "content": "So?"}, user(image(64, 64))],
        "chelsie",
    ),
    ([SYSTEM, user("?")], "ethan"),
]


@dataclass
class Expected:
    tokens: list
    codes: np.ndarray
    audio: np.ndarray


class Reference:
    def __init__(self, name, folder):
        self.name, self.folder, self.is_qwen3 = name, folder, name == "qwen3-omni"
        family = "Qwen3OmniMoe" if self.is_qwen3 else "Qwen2_5Omni"
        self.model = getattr(transformers, f"{family}ForConditionalGeneration").from_pretrained(
            folder
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        self._known = {}

    def pipeline(self, **overrides):
        """Greedy, in float32, and with budgets that cut the prompts into pieces."""
        settings = {
            "thinker.sampling.max_tokens": TEXT_TOKENS,
            "thinker.engine_args.max_picture_tokens": PICTURE_TOKENS,
            "talker.sampling.max_tokens": TALKER_TOKENS,
            **{f"{stage}.dtype": "float32" for stage in ("thinker", "talker", "vocoder")},
            **{f"{stage}.sampling.temperature": 0.0 for stage in ("thinker", "talker")},
            **{f"{stage}.max_batch_tokens": 23 for stage in ("thinker", "talker")},
        }
        return load_pipeline(self.name, model=str(self.folder), overrides=settings | overrides)

    def inputs(self, messages):
        """What transformers' processor gives, which cannot itself be built without torchvision."""
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, add_generation_prompt=True
        )
        found = {}
        for part in (p for m in messages if m["role"] == "user" for p in m["content"]):
            if part["type"] != "text":
                count, tensors = getattr(self, f"_{part['type']}")(io.BytesIO(part["data"]))
                text = text.replace(f"<|{part['type']}_pad|>", f"<|{part['type']}_PAD|>" * count, 1)
                for name, tensor in tensors.items():
                    found.setdefault(name, []).append(tensor)
        inputs = self.tokenizer(text.replace("_PAD|>", "_pad|>"), return_tensors="pt")
        return {**inputs, **{name: torch.cat(tensors) for name, tensors in found.items()}}

    def picture_size(self):
        side = 2 * self.model.config.thinker_config.vision_config.patch_size
        return {"shortest_edge": 56 * 56, "longest_edge": PICTURE_TOKENS * side**2}

    def _patches(self, pictures, size):
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        return processor(pictures, size=size, return_tensors="pt")

    def _image(self, file):
        seen = self._patches(Image.open(file), self.picture_size())
        return len(seen["pixel_values"]) // 4, seen

    def _video(self, file):
        with av.open(file) as container:
            frames = [frame.to_image() for frame in container.decode(video=0)]
        frames += frames[-1:] * (len(frames) % 2)
        size = dict.fromkeys(self.picture_size(), self.picture_size()["longest_edge"])
        even, odd = (self._patches(frames[first::2], size) for first in (0, 1))
        values = even["pixel_values"].unflatten(1, (3, 2, -1))
        values[:, :, 1] = odd["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 1]
        return len(values) // 4, {
            "pixel_values_videos": values.flatten(1),
            "video_grid_thw": even["image_grid_thw"][:1] * torch.tensor([len(frames) // 2, 1, 1]),
            "video_second_per_grid": torch.ones(1),
        }

    def _audio(self, file):
        heard = transformers.WhisperFeatureExtractor.from_pretrained(self.folder)(
            soundfile.read(file, dtype="float32")[0],
            sampling_rate=16_000,
            padding=True if self.is_qwen3 else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        frames = int(heard["attention_mask"].sum())
        count = (
            13 * (frames // 100) + (frames % 100 + 7) // 8 if self.is_qwen3 else (frames + 1) // 4
        )
        return count, {
            "input_features": heard["input_features"],
            "feature_attention_mask": heard["attention_mask"],
        }

    def case(self, index):
        if index not in self._known:
            self._known[index] = self.generate(*CASES[index])
        return self._known[index]

    def generate(self, messages, voice, **options):
        inputs, model, codes = self.inputs(messages), self.model, []
        options = {
            "thinker_max_new_tokens": TEXT_TOKENS,
            "talker_max_new_tokens": TALKER_TOKENS,
            **options,
        }
        if not self.is_qwen3:
            # transformers 5.27 drops a mask of all ones, and without a mask this talker skips its
            # start tokens and media positions. One padding token keeps the mask.
            for name, value in ("input_ids", self.tokenizer.pad_token_id), ("attention_mask", 0):
                inputs[name] = torch.nn.functional.pad(inputs[name], (1, 0), value=value)
            # Unless they are addressed to the thinker, generate() gives the talker the pixels too.
            inputs = {f"thinker_{k}" if "pixel" in k else k: v for k, v in inputs.items()}
            options["talker_eos_token_id"] = [
                model.talker.codec_pad_token,
                model.talker.codec_eos_token,
            ]
        vocoder = model.code2wav if self.is_qwen3 else model.token2wav
        with (
            vocoder.register_forward_pre_hook(lambda _, args: codes.append(args[0])),
            mock.patch("torch.randn", seed_zero_noise),
        ):
            tokens, wav = model.generate(
                **inputs,
                speaker=voice.title(),
                thinker_do_sample=False,
                thinker_eos_token_id=self.tokenizer.eos_token_id,
                talker_do_sample=False,
                **options,
            )
        reply = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        return Expected(reply, codes[0][0].numpy().T, wav.reshape(-1).numpy())


def seed_zero_noise(shape, **_):
    """The noise that our Qwen2.5-Omni vocoder draws for seed 0, in place of torch's."""
    blocks = [
        np.random.default_rng([0, frame // 2]).standard_normal((24, 80), np.float32)
        for frame in range(0, shape[1], 24)
    ]
    return torch.from_numpy(np.concatenate(blocks)[None, : shape[1]])
