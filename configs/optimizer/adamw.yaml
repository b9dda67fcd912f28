# @package _global_
# AdamW with torch's defaults.
optimizer: adamw
stepper:
  _target_: torch.optim.AdamW
  lr: 1.0e-3
  weight_decay: 1.0e-2
averager: null
schedule: null
