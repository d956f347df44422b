"""The messages that a client sends on the speech WebSocket."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from omni_serve.server.schemas import Body, EmbeddedSpeechRequest, only


class Config(EmbeddedSpeechRequest):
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
