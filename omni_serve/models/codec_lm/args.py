"""The `engine_args` of `codec-lm.talker`: a model's prompt, and the layout of its tokens."""

import math
import re
from collections import Counter
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from omni_serve.config.schema import Count
from omni_serve.errors import ConfigError
from omni_serve.generation.slots import SlotLayout
from omni_serve.generation.token_engine import TokenEngineArgs
from omni_serve.models.codec_lm.codecs import CodecSpec

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_Index = Annotated[int, Field(ge=0)]


class CodecLMArgs(TokenEngineArgs):
    prompt: list[int | str] = Field(
        description="The prompt of each sentence, as a list of token ids and strings. In a string, "
        "`{text}` and `{voice}` are filled in, and the rest may spell control tokens. Nothing else "
        "is added, not even a BOS token.",
    )
    first_code_id: _Index = Field(
        description="The token id of code 0 in a frame's first slot. Slot k's code c has the id "
        "`first_code_id + k * codebook_size + c`.",
    )
    codebook_size: Count = Field(description="How many codes each of the codec's codebooks has.")
    slots: list[_Index] = Field(
        default=[0],
        min_length=1,
        description="The codebook of each token in a frame. A codebook that is listed several "
        "times has that many codes a frame, in the order of time.",
    )
    end_ids: list[_Index] = Field(
        min_length=1, description="The token ids with which the model ends its speech."
    )
    language: str = Field(
        default="en",
        description="The code of the model's language. Numbers and abbreviations are spelt out "
        "only for `en`.",
    )

    @field_validator("prompt", mode="before")
    @classmethod
    def _check_prompt(cls, prompt: object) -> object:
        if not isinstance(prompt, list):
            return prompt
        for item in prompt:
            if not isinstance(item, str) and (type(item) is not int or item < 0):
                raise ValueError("should hold only token ids, and strings in quotes")
        names = _placeholders(prompt)
        if names - {"text", "voice"}:
            raise ValueError("should have no placeholder but {text} and {voice}")
        if "text" not in names:
            raise ValueError("should have a string with {text}")
        return prompt

    @field_validator("slots")
    @classmethod
    def _check_slots(cls, slots: list[int]) -> list[int]:
        if max(slots) >= len(set(slots)):
            raise ValueError("should name every codebook from 0 to its highest")
        return slots

    @field_validator("end_ids")
    @classmethod
    def _check_end_ids(cls, end_ids: list[int], info: ValidationInfo) -> list[int]:
        if not {"first_code_id", "codebook_size", "slots"} <= info.data.keys():
            return end_ids  # One of those has an error of its own.
        first = info.data["first_code_id"]
        last = first + len(info.data["slots"]) * info.data["codebook_size"] - 1
        if any(first <= id <= last for id in end_ids):
            raise ValueError(
                f"should lie outside the ids {first} to {last}, which first_code_id, codebook_size "
                "and slots give to the codes"
            )
        return end_ids

    @property
    def layout(self) -> SlotLayout:
        end_ids = sorted(set(self.end_ids))
        return SlotLayout(self.first_code_id, self.codebook_size, len(self.slots), end_ids)

    @property
    def takes_voice(self) -> bool:
        return "voice" in _placeholders(self.prompt)

    @property
    def prompt_ids(self) -> list[int]:
        return [item for item in self.prompt if isinstance(item, int)]

    @property
    def frames_per_cycle(self) -> int:
        """How many of the codec's frames the slots hold. `[0, 1, 0, 1]` holds two."""
        return math.gcd(*Counter(self.slots).values())

    @property
    def codes_per_frame(self) -> list[int]:
        """How many codes of each codebook one of the codec's frames has."""
        codebooks = sorted(set(self.slots))
        return [self.slots.count(codebook) // self.frames_per_cycle for codebook in codebooks]

    def check_against_model(self, vocab_size: int, stage_name: str) -> None:
        """Raise ConfigError if an id is not one of the model's."""
        where = f"{stage_name}.engine_args"
        limit = f"the model's ids end at {vocab_size - 1}"
        codes = self.layout.code_ids
        if codes.stop > vocab_size:
            raise ConfigError(
                f"{where}.first_code_id: with {len(self.slots)} slots and a codebook_size of "
                f"{self.codebook_size}, the codes have the ids {codes.start} to {codes[-1]}, but "
                f"{limit}"
            )
        for key, ids in [("end_ids", self.end_ids), ("prompt", self.prompt_ids)]:
            if max(ids, default=0) >= vocab_size:
                raise ConfigError(f"{where}.{key}: it has the id {max(ids)}, but {limit}")

    def check_against_codec(self, codec: CodecSpec, stage_name: str) -> None:
        """Raise ConfigError if the vocoder could not decode these frames."""
        where = f"{stage_name}.engine_args"
        if self.codebook_size != codec.codebook_size:
            raise ConfigError(
                f"{where}.codebook_size: it is {self.codebook_size}, but the codebooks of the "
                f"vocoder's {codec.kind} have {codec.codebook_size} codes"
            )
        if codec.takes(self.codes_per_frame):
            return
        expected = f"up to {len(codec.codes_per_frame)} codebooks, each as often as the others"
        if codec.needs_all_codebooks:
            expected = f"its codebooks {list(codec.codes_per_frame)} times each"
        raise ConfigError(
            f"{where}.slots: it names its codebooks {self.codes_per_frame} times each, but the "
            f"vocoder's {codec.kind} takes {expected}"
        )


def _placeholders(prompt: list[int | str]) -> set[str]:
    strings = [item for item in prompt if isinstance(item, str)]
    return {name for string in strings for name in PLACEHOLDER.findall(string)}
