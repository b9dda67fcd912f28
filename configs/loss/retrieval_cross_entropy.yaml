# @package _global_
loss: retrieval_cross_entropy
criterion: {} # It has no plain form on logits. Options, such as samples, go here.
link: torch.softmax
fused_criterion: pyfamilywise.linear_retrieval_cross_entropy
