"""Failures that a user can mend. They are reported as one message, with no traceback."""

import contextlib
import sys
from collections.abc import Iterator


class ExperimentError(Exception):
    pass


class DivergedError(ExperimentError):
    pass


class DamagedDataError(ExperimentError):
    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")


class MissingDataError(ExperimentError):
    """A file is not there and could not be fetched. A sweep succeeds without an optional one."""

    def __init__(self, message: str, optional: bool = False) -> None:
        super().__init__(message)
        self.optional = optional


@contextlib.contextmanager
def as_messages() -> Iterator[None]:
    """Around a command: ends it with a message in place of a traceback."""
    try:
        yield
    except ExperimentError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
