defaults:
  - base
  - loss: familywise
  - optional fastest: ${loss}
  - optimizer: adamw
  - optional fine_tuning: ${optimizer}
  - _self_

experiment: language
# A name on huggingface.co, a folder, or `tiny` for a small byte-level model.
model: ${by_profile:{paper:distilbert/distilgpt2,quick:tiny}}
text: null # A UTF-8 file. The default is Python's reference topics.
context: ${by_profile:{paper:128,quick:32}}
batch_size: 4
steps: ${by_profile:{paper:40,quick:20}}
test_every: 4 # The steps between validations.
held_out_share: 0.05 # For validation, and again for testing,
held_out_windows: 32 # up to this many contexts.
device: cpu
# bfloat16 where the hardware has it; or float32, or bfloat16.
precision: ${by_profile:{paper:auto,quick:float32}}
averager: null
stepper:
  fused: ${by:optimizer,{adam:true,adamw:true,adagrad:true}}
  # Prodigy's advice for large models: it adapts on every 11th weight.
  slice_p: ${by:optimizer,{prodigy:11}}

plan: {position: 70, minutes: 12}
results:
  labels: [optimizer, loss, criterion.negatives, criterion.samples, criterion.temperature, seed]
  added: # Release 0.1.0 stored a stage `fine_tuning`, with these values.
    {optimizer: prodigy, criterion.negatives: null, criterion.samples: null, criterion.temperature: null}
  metric: test_accuracy
sweeps:
  options:
    alone: true
    grid:
      - {loss: [cross_entropy]}
      - loss: [sampled_softmax]
        criterion.negatives: ${by_profile:{paper:[256,1024,4096],quick:[16]}}
      - loss: [retrieval_cross_entropy]
        criterion.samples: ${by_profile:{paper:[16,64,256],quick:[16,256]}}
      - loss: [familywise]
        criterion.temperature: ${by_profile:{paper:[4,8,16],quick:[4]}}
  seeds:
    alone: true
    best: {stage: options, each: loss, by: validation_score}
    grid:
      seed: ${by_profile:{paper:[1,2],quick:[1]}}
