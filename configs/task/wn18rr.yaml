# @package _global_
defaults:
  - override /optimizer: adagrad

task: wn18rr
epochs: ${by_profile:{paper:10,quick:4}}
batch_size: ${by_profile:{paper:1024,quick:512}} # Facts, each in one direction.
