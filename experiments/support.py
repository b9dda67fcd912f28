"""The size of the support for Gaussian logits, and its estimates: the paper's Figure 3."""

from pathlib import Path

import torch
from pydantic import PositiveFloat, PositiveInt

import pyfamilywise
import trackexp

from .base import app, schema

# What a row's `panel` says is being varied.
KAPPA, SIGMA = range(2)


class Config(schema.Config):
    """It trains nothing."""

    classes: PositiveInt
    sigma: PositiveFloat
    decades: PositiveInt
    rows: PositiveInt


def files(config: Config) -> list[Path]:
    return []


def run(config: Config, run: trackexp.Run) -> None:
    classes = config.classes

    def gaussian(rows: int, sigma: float) -> torch.Tensor:
        return torch.randn(rows, classes, dtype=torch.float64) * sigma / classes

    row = gaussian(1, config.sigma)[0]
    h = (row.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, classes + 1)
    shown = torch.logspace(0, 1, 80, base=classes).round().long().tolist()
    for kappa in sorted({*shown, int(pyfamilywise.support_size(row))}):
        run.log(
            {
                "panel": KAPPA,
                "classes": classes,
                "sigma": config.sigma,
                "kappa": kappa,
                "h": h[kappa - 1],
            }
        )

    for sigma in (10 ** (quarter / 4) for quarter in range(4 * config.decades + 1)):
        logits = gaussian(config.rows, sigma)
        sizes = pyfamilywise.support_size(logits).double()
        estimates = {
            method: pyfamilywise.estimate_support_size(logits, method=method).mean()
            for method in ("theorem5", "root")
        }
        spread = {
            "low": sizes.quantile(0.2),
            "high": sizes.quantile(0.8),
            "error": sizes.std() / config.rows**0.5,
        }
        run.log(
            {
                "panel": SIGMA,
                "classes": classes,
                "sigma": sigma,
                "support_size": sizes.mean(),
                **spread,
                **estimates,
            }
        )


if __name__ == "__main__":
    app.main("support")
