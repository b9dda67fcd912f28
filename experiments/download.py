"""Fetch every data set that the declared sweeps read, and say which could not be had."""

import sys

from .base import declared, lifecycle
from .base.errors import MissingDataError


def main() -> None:
    missing: dict[str, bool] = {}
    for experiment in ("mnist", "cifar100", "uci", "proportions"):
        by_set = {
            settings.get("dataset"): settings
            for _, settings in declared.runs(experiment, sys.argv[1:])
        }
        for settings in by_set.values():
            try:
                lifecycle.identity(settings)
            except MissingDataError as error:
                missing[str(error)] = error.optional
    for message, optional in missing.items():
        print(f"missing{' (optional)' * optional}: {message}", file=sys.stderr)
    sys.exit(0 if all(missing.values()) else 1)


if __name__ == "__main__":
    main()
