defaults:
  - base
  - _self_

experiment: timing
device: cpu
rows: 32
repeats: ${by_profile:{paper:20,quick:5}}
decades: ${by_profile:{paper:6,quick:4}} # K runs from 10, and sigma from 1, to 10^decades.
sigma_classes: ${by_profile:{paper:100000,quick:1000}} # K where sigma varies.
compile: ${by_profile:{paper:true,quick:false}} # Also time compiled cross entropy.
methods:
  naive: pyfamilywise.baselines.naive
  partition: pyfamilywise.baselines.partition
  heaps: pyfamilywise.baselines.heaps
  topk: pyfamilywise.baselines.topk
  topk_ada: pyfamilywise.baselines.topk_ada
  cross_entropy: torch.nn.functional.cross_entropy
  familywise: pyfamilywise.familywise_loss
costs: # The slides' four losses, on proportions over a few labels.
  rows: 1024
  classes: 1000
  labels: 10
  losses: [sparsemax, fitzpatrick_sparsemax, logistic, fitzpatrick_logistic]
threads: 2
force: true # A timing is never reused.

plan: {position: 10, minutes: 4}
results: {labels: [device], part: device}
sweeps:
  devices:
    alone: true
    grid:
      device: [cpu]
  gpu:
    alone: true
    needs_gpu: true
    grid:
      device: [cuda]
