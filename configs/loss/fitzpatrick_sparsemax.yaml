# @package _global_
loss: fitzpatrick_sparsemax
criterion:
  _target_: pyfamilywise.FitzpatrickSparsemaxLoss
link: pyfamilywise.sparsemax
fused_criterion: null
