# @package _global_
loss: familywise
criterion:
  _target_: pyfamilywise.FamilywiseLoss
link: null
fused_criterion: pyfamilywise.linear_familywise_loss
