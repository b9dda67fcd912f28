"""The usual schedule for fine-tuning."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warm_up_and_decay(optimizer: Optimizer, total_steps: int, warm_up: float) -> LambdaLR:
    """The step size rises evenly over the first share `warm_up` of the steps, then falls towards 0."""
    if not 0 <= warm_up <= 1:
        raise ValueError(f"warm_up must be a share from 0 to 1, not {warm_up}")
    rising = max(1, round(warm_up * total_steps))
    falling = total_steps - rising + 1
    return LambdaLR(
        optimizer, lambda done: min((done + 1) / rising, (total_steps - done) / falling)
    )
