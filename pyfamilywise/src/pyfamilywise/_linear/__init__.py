"""The fused output layer: retrieve a short list of classes for each row, and work from that list.

The familywise loss retrieves the support, cross entropy a sample, and `linear_topk` the k best. The
backends do the retrieving, and one backward pass serves all three.
"""
