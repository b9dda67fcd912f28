"""A small, crash-safe experiment logger that writes plain files."""

from ._compare import compare
from ._format import FormatError
from ._provenance import hardware
from ._records import Record, find, records
from ._run import Run, init
from ._tables import read_metrics, read_runs

__all__ = [
    "FormatError",
    "Record",
    "Run",
    "compare",
    "find",
    "hardware",
    "init",
    "read_metrics",
    "read_runs",
    "records",
]
