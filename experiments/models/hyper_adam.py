"""GDTUO's Adam, whose hyperparameters are learned by SGD, stepped like a torch optimizer."""

from typing import Any

from gradient_descent_the_ultimate_optimizer import gdtuo
from torch import nn


class HyperAdam:
    replaces_parameters = True

    def __init__(self, model: nn.Module, lr: float, hyper_lr: float) -> None:
        if not (lr >= 0 and hyper_lr >= 0):
            raise ValueError(f"lr and hyper_lr must not be negative, and are {lr} and {hyper_lr}")
        self._adam = gdtuo.Adam(float(lr), optimizer=gdtuo.SGD(float(hyper_lr)))
        self._weights = gdtuo.Optimizable(dict(model.named_parameters()), self._adam)
        # The package's ModuleWrapper would untie tied weights, so each place of each is listed.
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._places = [
            (module, key, names[parameter])
            for module in model.modules()
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.zero_grad()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"lr": self._adam.parameters["alpha"]}]

    def zero_grad(self) -> None:
        self._weights.begin()
        self._weights.zero_grad()

    def step(self) -> None:
        self._adam.step(self._weights.parameters)
        for module, key, name in self._places:
            module._parameters[key] = self._weights.parameters[name]
