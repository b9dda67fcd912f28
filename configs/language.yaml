defaults:
  - base
  - loss: familywise
  - optimizer: prodigy
  - _self_

experiment: language
# A name on huggingface.co, a folder, or `tiny` for a small byte-level model.
model: ${by_profile:{paper:distilbert/distilgpt2,quick:tiny}}
text: null # A UTF-8 file. The default is Python's reference topics.
context: ${by_profile:{paper:128,quick:32}}
batch_size: 4
steps: ${by_profile:{paper:100,quick:40}}
test_every: 10
held_out_share: 0.05 # For calibration, and again for testing,
held_out_windows: 32 # up to this many contexts.
device: cpu
averager: null
stepper:
  # Prodigy's advice for large models: it adapts on every 11th weight.
  slice_p: ${by:optimizer,{prodigy:11}}

plan: {position: 70, minutes: 24}
results: {labels: [loss, seed], metric: test_accuracy}
sweeps:
  fine_tuning:
    alone: true
    grid:
      seed: ${by_profile:{paper:[0,1,2],quick:[0]}}
      loss: [familywise, cross_entropy]
