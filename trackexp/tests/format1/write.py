"""Wrote the runs beside it, under trackexp 0.1.0. Later releases must open them as they are."""

import math
import os

import trackexp

if __name__ == "__main__":
    config = {"seed": 2**63 + 1, "optimizer": {"lr": 1.2e-6}, "clip": math.inf}
    with trackexp.init("finished", config) as run:
        run.note(precision="float32")
        run.log({"loss": 0.5, "norm": math.inf})
        run.log({"accuracy": 0.75}, step=0)

    run = trackexp.init("failed", config)
    run.log({"loss": math.nan})
    run.finish(ValueError("diverged"))

    run = trackexp.init("killed", config)
    with run.timer("train"):
        run.log({"loss": 3.0, "stale": 1}, step=0)
        run.log({"loss": 2.5, "stale": 1}, step=1)
    run.finish(KeyboardInterrupt())
    run = trackexp.init("killed", config, resume=True)
    run.log({"loss": 2.0}, step=1)
    run.log({"loss": 1.0}, step=2)
    os.kill(os.getpid(), 9)
