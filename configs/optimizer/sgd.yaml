# @package _global_
# A recipe made for cross entropy.
optimizer: sgd
stepper:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
averager: null
schedule:
  _target_: torch.optim.lr_scheduler.OneCycleLR
  max_lr: ${stepper.lr}
  cycle_momentum: false
