"""An entry of configs/optimizer/: a stepper, with its schedule and its averager if it has them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from . import targets
from .errors import DivergedError, ExperimentError

if TYPE_CHECKING:
    from .schema import Trained

_TAKE_SPARSE_GRADIENTS = ("torch.optim.SGD", "torch.optim.Adagrad")


def _replaces_parameters(config: "Trained") -> bool:
    """Such a stepper takes the model, and cannot be saved, since its state is an autograd graph."""
    return getattr(targets.locate(config.stepper["_target_"]), "replaces_parameters", False)


def check(config: "Trained") -> None:
    for key in ("stepper", "schedule", "averager"):
        if (node := getattr(config, key)) is not None:
            if "_target_" not in node:
                raise ExperimentError(f"optimizer={config.optimizer} has no {key} to set")
            targets.check_options(key, node["_target_"], targets.options(node), supplied=1)
    if config.schedule and _replaces_parameters(config):
        raise ExperimentError(
            f"optimizer={config.optimizer} learns its step size: no schedule fits"
        )
    if config.criterion.get("sparse_grad") and (
        config.stepper["_target_"] not in _TAKE_SPARSE_GRADIENTS
        or config.stepper.get("weight_decay")
        or config.stepper.get("fused")
    ):
        raise ExperimentError(
            f"optimizer={config.optimizer} cannot take the sparse gradients of criterion.sparse_grad."
            " optimizer=sgd can, with stepper.weight_decay=0, and so can adagrad unless it is fused"
        )


def unread(config: "Trained") -> dict[str, str]:
    """The options that the schedule would overrule or pass over, each with the reason."""
    if not (schedule := config.schedule):
        return {}
    lengths = ("schedule.total_steps", "schedule.epochs", "schedule.steps_per_epoch")
    reasons = dict.fromkeys(lengths, "its schedule lasts as long as the run")
    if not schedule["_target_"].endswith(".OneCycleLR"):
        return reasons
    if schedule.get("max_lr") != config.stepper.get("lr"):
        reasons["stepper.lr"] = "schedule.max_lr sets its step size"
    if schedule.get("cycle_momentum", True):
        return reasons | {"stepper.momentum": "its schedule cycles the momentum"}
    ends = ("schedule.base_momentum", "schedule.max_momentum")
    return reasons | dict.fromkeys(ends, "it needs schedule.cycle_momentum=true")


class Optimizer:
    """Trains `model` for `steps` steps. A step may replace its parameters, so keep none of them."""

    def __init__(self, config: "Trained", model: nn.Module, steps: int) -> None:
        self.can_be_saved = not _replaces_parameters(config)
        trained = list(model.parameters()) if self.can_be_saved else model
        self.stepper = targets.partial("stepper", config.stepper)(trained)
        self.averager: Any = config.averager and targets.partial("averager", config.averager)(model)
        self.schedule: Any = config.schedule and targets.partial("schedule", config.schedule)(
            self.stepper, total_steps=steps
        )

    def step(self) -> None:
        """Follow the gradients, and clear them."""
        try:
            self.stepper.step()
        except AssertionError as error:  # This is how DoG reports a NaN.
            raise DivergedError(f"the run diverged: {error}") from None
        self.stepper.zero_grad()
        if self.averager:
            self.averager.step()
        if self.schedule:
            self.schedule.step()

    @property
    def step_size(self) -> Any:
        group = self.stepper.param_groups[0]
        # DoG's is eta, and Prodigy scales lr by d.
        return group["eta"][0] if "eta" in group else group["lr"] * group.get("d", 1)

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.stepper, "averager": self.averager, "schedule": self.schedule}
        return {name: part for name, part in parts.items() if part}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        for group in self.stepper.param_groups:  # Loading leaves DoG's running sums on the CPU.
            device = group["params"][0].device
            group.update({key: x.to(device) for key, x in group.items() if isinstance(x, Tensor)})
