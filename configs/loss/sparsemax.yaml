# @package _global_
loss: sparsemax
criterion:
  _target_: pyfamilywise.SparsemaxLoss
link: pyfamilywise.sparsemax
fused_criterion: null
