# @package _global_
loss: cross_entropy
criterion:
  _target_: torch.nn.CrossEntropyLoss
link: torch.softmax
fused_criterion: null
