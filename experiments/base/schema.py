"""The types of a run's config. An experiment's `Config` adds its own keys to one of these."""

from typing import Annotated, Any, Literal, Self

import torch
from omegaconf import OmegaConf
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from . import criterion, optimizer


def _device(name: str) -> str:
    try:
        if torch.device(name).type != "meta":
            return name
    except RuntimeError:
        pass
    raise ValueError("it must name a device, such as cpu, cuda or cuda:1")


Device = Annotated[str, AfterValidator(_device)]
Precision = Literal["auto", "float32", "bfloat16"]
Share = Annotated[float, Field(gt=0, lt=1)]
# Text, even where Hydra has read a number.
Name = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, int) else x)]
# Any value. A mapping's keys are read as attributes.
Tree = Annotated[Any, AfterValidator(lambda x: OmegaConf.create(x) if isinstance(x, dict) else x)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Config(Strict):
    """The keys of configs/base.yaml."""

    experiment: str
    profile: str
    stand_in: bool
    seed: Annotated[NonNegativeInt, Field(lt=2**64)]
    threads: PositiveInt | None
    runs_dir: str
    data_dir: str
    download: bool
    force: bool
    reuse: bool
    alone: bool
    sources: Tree

    def unread(self) -> dict[str, str]:
        """The keys that this run has but would not read, each with the reason."""
        return {}


class WithLoss(Config):
    """Adds the keys of configs/loss/."""

    loss: str
    criterion: dict[str, Any]
    link: str | None = None
    fused_criterion: str | None = None

    @property
    def fuses(self) -> bool:
        """Whether the run calls the loss's fused form. By default, only if it has no other."""
        return "_target_" not in self.criterion

    def unread(self) -> dict[str, str]:
        if self.fuses:
            unused = {"criterion._target_": "it calls the fused form, unless fused_criterion=null"}
        else:
            unused = {"fused_criterion": "it calls the plain form"}
        return unused | {"link": "it predicts the class with the largest logit"}

    @model_validator(mode="after")
    def _usable_loss(self) -> Self:
        criterion.check(self)
        return self


class Trained(WithLoss):
    """Adds the device, and the keys of configs/optimizer/."""

    device: Device
    optimizer: str
    stepper: dict[str, Any]
    schedule: dict[str, Any] | None = None
    averager: dict[str, Any] | None = None

    def unread(self) -> dict[str, str]:
        return (
            super().unread() | optimizer.unread(self) | {"averager": "it tests no averaged model"}
        )

    @model_validator(mode="after")
    def _usable_optimizer(self) -> Self:
        optimizer.check(self)
        return self
