# @package _global_
# CIFAR-100 only: a recipe small enough for a CPU, on the real data.
profile: cpu
stand_in: false
