# @package _global_
# DoG with the larger first step that its authors advise for networks with batch norm.
defaults:
  - dog
  - _self_

optimizer: dog_batch_norm
stepper:
  reps_rel: 1.0e-4
