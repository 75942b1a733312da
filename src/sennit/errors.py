"""Sennit's own errors. Each message is one line: what was found, what was expected, what to do."""


class SennitError(Exception):
    """The base of every error that Sennit raises on purpose."""


class InvalidArgumentError(SennitError, ValueError):
    """An option, prompt or message that can't be accepted."""

    def __init__(self, message: str, argument: str | None = None) -> None:
        super().__init__(message)
        self.argument = argument


class PromptTooLongError(InvalidArgumentError):
    """A prompt that doesn't fit the context or the cache."""


class ConstraintError(InvalidArgumentError):
    """A schema, pattern or grammar that can't be enforced."""

    def __init__(self, argument: str, cause: str, is_limit: bool = False) -> None:
        super().__init__(f"{argument} can't be enforced: {cause}", argument)
        self.cause, self.is_limit = cause, is_limit

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.argument, self.cause, self.is_limit)


class CheckpointError(SennitError, ValueError):
    """A model that can't be found, can't be read, or can't be computed correctly."""


class GenerationError(SennitError, RuntimeError):
    """A request that was accepted and then failed."""


class DeadEndError(GenerationError):
    """A request whose own options left no token to choose."""
