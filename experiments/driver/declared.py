"""An experiment's declared sweep: the `sweeps` key of its config."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from ..base.errors import ExperimentError
from ..base.schema import Strict
from . import composing, overrides, sweeping
from .composing import Composer, Job
from .launching import Outcome
from .lifecycle import Planned

Grid = dict[str, list[Any]]


class Best(Strict):
    stage: str
    each: str
    by: str

    def winners(self, composer: Composer, given: Sequence[str]) -> list[list[str]]:
        """The overrides of each group's best run. A group has none until all its runs have finished."""
        groups: dict[Any, list[tuple[float | None, list[str]]]] = {}
        for job in stages(composer, given)[0][self.stage].jobs(composer, given):
            run = next(sweeping.planned(job))
            groups.setdefault(job.runs[0][self.each], []).append((self._score(run), job.overrides))
        return [
            max(group, key=lambda entry: entry[0] or 0.0)[1]
            for group in groups.values()
            if all(score is not None for score, _ in group)
        ]

    def _score(self, run: Planned | Outcome) -> float | None:
        if isinstance(run, Outcome) or not (record := run.finished()):
            return None
        return max(row[self.by] for row in record.rows() if self.by in row)


class Stage(Strict):
    """configs/base.yaml describes these keys."""

    grid: Grid | list[Grid]
    each: Grid = Field(default_factory=dict)
    alone: bool = False
    on_request: bool = False
    profile: str | None = None
    needs_gpu: bool = False
    file: str = "curves.csv"
    best: Best | None = None
    publish: bool = False

    def jobs(self, composer: Composer, given: Sequence[str]) -> list[Job]:
        """Where the user sets one of the stage's keys, the user's values stand."""
        own = [o for o in given if overrides.root(o) not in composing.DECLARATION]
        taken = {overrides.key(override).removeprefix("each.") for override in own}
        each = [
            overrides.standard(f"each.{key}={overrides.literal(values)}")
            for key, values in self.each.items()
            if key not in taken
        ]
        own += [f"profile={self.profile}"] * bool(self.profile)
        jobs = []
        for chosen in self.best.winners(composer, given) if self.best else [own]:
            for grid in self.grid if isinstance(self.grid, list) else [self.grid]:
                free = overrides.of_grid({key: x for key, x in grid.items() if key not in taken})
                jobs += composer.jobs([*free, *each, f"alone={self.alone}", *chosen])
        return jobs


def stages(composer: Composer, given: Sequence[str]) -> tuple[dict[str, Stage], list[str]]:
    """All stages, and the names of those to run."""
    read = ("profile", "sources", *composing.DECLARATION)
    own = [composer.in_full(o) for o in given if overrides.root(o) in read]
    config = composer.composed(overrides.points(own)[0])
    found = {name: Stage(**stage) for name, stage in composing.resolved(config.sweeps).items()}
    if config.stages is None:
        return found, [name for name, stage in found.items() if not stage.on_request]
    asked = [config.stages] if isinstance(config.stages, str) else list(config.stages)
    if unknown := set(asked) - found.keys():
        raise ExperimentError(
            f"{composer.experiment} has no stage {unknown.pop()}: choose from {', '.join(found)}"
        )
    return found, asked
