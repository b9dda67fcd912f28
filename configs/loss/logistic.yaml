# @package _global_
loss: logistic
criterion:
  _target_: pyfamilywise.LogisticLoss
link: torch.softmax
fused_criterion: null
