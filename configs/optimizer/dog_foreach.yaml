# @package _global_
# DoG's arithmetic in a few kernels a step, with no read from the device: for GPUs.
defaults:
  - dog
  - _self_

optimizer: dog_foreach
stepper:
  _target_: experiments.models.foreach_dog.ForeachDoG
averager:
  _target_: experiments.models.foreach_dog.ForeachAverager
