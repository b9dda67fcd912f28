# @package _global_
# What optimizer=adamw means in `language`.
stepper:
  lr: ${by_profile:{paper:1.0e-4,quick:1.0e-2}}
schedule:
  _target_: experiments.models.schedule.warm_up_and_decay
  warm_up: 0.1
