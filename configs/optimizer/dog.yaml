# @package _global_
# DoG as in its authors' example.
optimizer: dog
stepper:
  _target_: dog.DoG
  reps_rel: 1.0e-6
  lr: 1.0
  weight_decay: 0.0
averager:
  _target_: dog.PolynomialDecayAverager
  gamma: 8
schedule: null
