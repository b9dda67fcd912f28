"""Failures that a user can mend. They are reported as one message, with no traceback."""


class ExperimentError(Exception):
    pass


class DamagedDataError(ExperimentError):
    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")


class MissingDataError(ExperimentError):
    """A file is not there and could not be fetched. A sweep succeeds without an optional one."""

    def __init__(self, message: str, optional: bool = False) -> None:
        super().__init__(message)
        self.optional = optional
