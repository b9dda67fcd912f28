# @package _global_
# In the race, each loss runs in its fastest form. fused_criterion=null gives torch's own.
fused_criterion: experiments.models.full_softmax.linear_cross_entropy
