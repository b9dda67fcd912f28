# @package _global_
defaults:
  - override /optimizer: adam

task: beauty
epochs: ${by_profile:{paper:6,quick:4}}
batch_size: ${by_profile:{paper:128,quick:64}} # Users.
