# @package _global_
# Adagrad, with the step size of ComplEx's recipe.
optimizer: adagrad
stepper:
  _target_: torch.optim.Adagrad
  lr: 0.1
averager: null
schedule: null
