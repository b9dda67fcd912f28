defaults:
  - base
  - loss: familywise
  - _self_

experiment: language
model: distilbert/distilgpt2 # A name on huggingface.co, or a folder.
text: null # A UTF-8 file. The default is Python's reference topics.
context: ${by_profile:{paper:128,quick:32}}
batch_size: 4
steps: ${by_profile:{paper:100,quick:40}}
test_every: 10
held_out_share: 0.05 # For calibration, and again for testing,
held_out_windows: 32 # up to this many contexts.
optimizer:
  _target_: prodigyopt.Prodigy
  slice_p: 11 # The package's advice for large models: it adapts on every 11th weight.

sweeps:
  fine_tuning:
    alone: true
    grid:
      seed: ${by_profile:{paper:[0,1,2],quick:[0]}}
      loss: [familywise, cross_entropy]
