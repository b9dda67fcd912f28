# @package _global_
# The full protocol, on the real data.
profile: paper
stand_in: false
