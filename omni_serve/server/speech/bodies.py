"""The speech request's fields, as these routes take them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from omni_serve.server.schemas import Body, List, SpeechRequest, only

MAX_ITEMS = 32


class _Unstreamed(SpeechRequest):
    """How the audio travels is the route's to say."""

    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "wav"
    stream: Annotated[bool, only(False)] = False
    stream_format: None = None
    word_timings: Annotated[bool, only(False)] = False


class Item(_Unstreamed):
    priority: Literal["batch"] = "batch"


class BatchRequest(Item):
    input: Annotated[str, only("")] = ""
    items: List[Item] = Field(min_length=1, max_length=MAX_ITEMS)

    def completed(self, item: Item) -> Item:
        """What it leaves out is as the batch says."""
        missing = self.model_fields_set - item.model_fields_set - {"items"}
        return item.model_copy(update={name: getattr(self, name) for name in missing})


class Config(_Unstreamed):
    type: Literal["session.config"]
    input: Annotated[str, only("")] = ""
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    stream_audio: bool = False
    word_timestamps: bool = False

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.stream_audio and "response_format" not in self.model_fields_set:
            self.response_format = "pcm"
        if self.word_timestamps and not (self.stream_audio and self.response_format == "pcm"):
            raise ValueError("word_timestamps needs stream_audio, and the response_format pcm")
        return self


class Text(Body):
    type: Literal["input.text"]
    text: str


class End(Body):
    type: Literal["input.done", "session.close"]


MESSAGES: dict[str, type[Body]] = {
    "session.config": Config,
    "input.text": Text,
    "input.done": End,
    "session.close": End,
}
