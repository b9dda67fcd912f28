# @package _global_
# The recipe in gdtuo's README: Adam, whose hyperparameters SGD learns.
optimizer: gdtuo
stepper:
  _target_: experiments.models.hyper_adam.HyperAdam
  lr: 1.0e-3
  hyper_lr: 1.0e-5
averager: null
schedule: null
