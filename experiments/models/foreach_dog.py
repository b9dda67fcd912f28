"""DoG and its averager in a few kernels a step.

The package's step reads a scalar back for each parameter tensor, which stalls a GPU. These keep its
arithmetic and its state, and never wait for the device. Divergence shows in the loss.
"""

from typing import Any

import dog
import torch
from torch import Tensor


def _norm(tensors: Any) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)).norm()


class ForeachDoG(dog.DoG):
    def __init__(
        self,
        params: Any,
        reps_rel: float = 1e-6,
        lr: float = 1.0,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        """The package's options but `init_eta`, which this step does not follow."""
        super().__init__(params, reps_rel=reps_rel, lr=lr, weight_decay=weight_decay, eps=eps)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = group["params"]
            gradients = [parameter.grad for parameter in parameters]
            if group["weight_decay"]:
                torch._foreach_add_(gradients, parameters, alpha=group["weight_decay"])
            if "init_buffer" not in group:
                group["init_buffer"] = [parameter.detach().clone() for parameter in parameters]
                group["rbar"], group["G"] = (
                    group["reps_rel"] * (1 + _norm(parameters)),
                    group["eps"],
                )
            distance = _norm(torch._foreach_sub(parameters, group["init_buffer"]))
            group["rbar"] = torch.maximum(distance, group["rbar"].to(distance.device))
            group["G"] = _norm(gradients).square() + group["G"]
            eta = group["lr"] * group["rbar"] / group["G"].sqrt()
            group["eta"] = [eta] * len(parameters)
            torch._foreach_sub_(parameters, torch._foreach_mul(gradients, eta))


class ForeachAverager(dog.PolynomialDecayAverager):
    def __init__(self, model: torch.nn.Module, gamma: float) -> None:
        super().__init__(model, gamma)
        # The rest are batch norm's counts of batches, which an averaged model never reads.
        self._averages, self._values = (
            [x for x in module.state_dict().values() if x.is_floating_point()]
            for module in (self.av_model, model)
        )

    def step(self) -> None:
        torch._foreach_lerp_(self._averages, self._values, (self.gamma + 1) / (self.gamma + self.t))
        self.t += 1
