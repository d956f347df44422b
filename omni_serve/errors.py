"""The errors that cross process and API boundaries with their type."""


class OmniError(Exception):
    """Base of every error that omni-serve raises on purpose. Its message is meant for the user."""


class ConfigError(OmniError):
    """The pipeline's description or a command's arguments are wrong, or name an unusable model."""


class InvalidRequest(OmniError, ValueError):
    """One request is wrong. `param` names the part of it, where one is to blame."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PayloadError(OmniError):
    """A stage's output breaks its declaration."""


class StageError(OmniError):
    """An engine or a processor failed. The message names the stage."""


class Unavailable(OmniError):
    """The pipeline cannot serve: it is stopping, or a stage is gone for good."""


class Overloaded(OmniError):
    """The pipeline is full. Trying again after `retry_after` seconds may succeed."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
