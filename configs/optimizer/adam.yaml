# @package _global_
# Adam with torch's defaults.
optimizer: adam
stepper:
  _target_: torch.optim.Adam
  lr: 1.0e-3
averager: null
schedule: null
