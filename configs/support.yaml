defaults:
  - base
  - _self_

experiment: support
classes: 10000
sigma: 1000 # For the row whose H_kappa is drawn.
decades: 5 # Elsewhere, sigma runs from 1 to 10^decades.
rows: ${by_profile:{paper:500,quick:20}}

plan: {position: 20, minutes: 1}
results: {labels: [seed]}
sweeps:
  gaussian:
    alone: true
    grid:
      seed: [0]
