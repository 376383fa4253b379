"""The errors that rnnx raises."""

CLOSED = "the model is closed; load it again"


class Error(Exception):
    """The base of every rnnx error."""


class InputError(Error, ValueError):
    """An argument, a row or a file cannot be used. `row` is the row at fault, if there is one."""

    def __init__(self, cause: str, row: int | None = None) -> None:
        super().__init__(cause if row is None else f"row {row}: {cause}")
        self.cause = cause
        self.row = row


class BundleError(InputError):
    """A bundle is missing, damaged, or of a newer format."""


class EngineError(Error):
    """An engine is unavailable, cannot take the bundle, or failed."""


class Unavailable(EngineError):
    """An engine lacks a package, a driver or a device on this machine."""


class OverloadError(Error):
    """A batcher's queue is full. The request was not run, and may be sent again."""


class DeadlineError(Error, TimeoutError):
    """A request was not answered in the time that it allowed."""


def first_line(error: BaseException) -> str:
    """Shortens another library's error to one line, for quoting in an rnnx error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
