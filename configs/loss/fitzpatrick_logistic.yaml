# @package _global_
loss: fitzpatrick_logistic
criterion:
  _target_: pyfamilywise.FitzpatrickLogisticLoss
link: torch.softmax
fused_criterion: null
