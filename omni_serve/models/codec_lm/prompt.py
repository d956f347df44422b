"""Builds a codec language model's prompt, in which a caller's text can spell no control token."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from omni_serve.errors import InvalidRequest
from omni_serve.generation.text.special_tokens import control_tokens, install_escaper
from omni_serve.models.codec_lm.args import PLACEHOLDER, CodecLMArgs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BRACKETED = re.compile(r"[<\[].*\w.*[>\]]")
"""What a control token looks like where a tokenizer keeps it in its ordinary vocabulary."""


class PromptBuilder:
    """Fills in the YAML's `prompt`. Of the control tokens, the text may have only `model_tags`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", args: CodecLMArgs, model_tags: Collection[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = args.prompt
        reserved = control_tokens(tokenizer)
        added = tokenizer.added_tokens_decoder
        own_ids = {*args.layout.code_ids, *args.end_ids, *args.prompt_ids}
        for token, id in tokenizer.get_vocab().items():
            if id in own_ids and len(token) > 1 and (id in added or _BRACKETED.fullmatch(token)):
                reserved[id] = token
        reserved = {id: token for id, token in reserved.items() if token not in model_tags}
        self._escaper = install_escaper(tokenizer, reserved.values())
        self._reserved_ids = reserved.keys() - {tokenizer.unk_token_id}
        self._layout_ids = self._reserved_ids & own_ids

    def build(self, text: str, voice: str) -> list[int]:
        voice = self._escaper.escape_text(voice)
        without_text = self._encode(" ", voice)
        # A voice may complete a speaker's token, as in `<|{voice}|>`, but none of the layout's.
        voice_ids = self._tokenizer.encode(voice, add_special_tokens=False)
        adds_own_token = _differ_in(self._layout_ids, without_text, self._encode(" ", " "))
        if adds_own_token or not self._reserved_ids.isdisjoint(voice_ids):
            raise InvalidRequest("the voice spells one of the model's control tokens", "voice")

        prompt = self._encode(self._escaper.escape_text(text), voice)
        # A normaliser, or the template's own characters, can make a token of text that was none.
        if _differ_in(self._reserved_ids, prompt, without_text):
            raise InvalidRequest("the text spells one of the model's control tokens", "input")
        return prompt

    def _encode(self, text: str, voice: str) -> list[int]:
        values = {"text": text, "voice": voice}
        ids = []
        for item in self._template:
            if isinstance(item, int):
                ids.append(item)
            else:
                filled = PLACEHOLDER.sub(lambda match: values[match[1]], item)
                ids += self._tokenizer.encode(filled, add_special_tokens=False)
        return ids


def _differ_in(ids: Collection[int], one: list[int], other: list[int]) -> bool:
    """Whether two prompts differ once every token but those of `ids` is taken out."""
    return [id for id in one if id in ids] != [id for id in other if id in ids]
