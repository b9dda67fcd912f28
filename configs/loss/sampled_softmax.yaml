# @package _global_
loss: sampled_softmax
criterion: {} # It has no plain form on logits. Its option, negatives, goes here.
link: torch.softmax
fused_criterion: experiments.models.sampled_softmax.linear_sampled_softmax
