defaults:
  - base
  - loss: familywise
  - optimizer: dog
  - _self_

experiment: cifar100
epochs: ${by:optimizer,{sgd:${by_profile:{paper:12,cpu:12,quick:2}},other:${by_profile:{paper:200,cpu:30,quick:3}}}}
batch_size: 128
width: ${by_profile:{paper:64,cpu:16,quick:4}}
stem_stride: ${by_profile:{paper:1,cpu:2,quick:2}}
padding: 4
device: ${by_profile:{paper:cuda,cpu:cpu,quick:cpu}}
precision: auto # bfloat16 where the hardware has it; or float32, or bfloat16.
max_steps: null # Ends each epoch early, to try a recipe out.

sources:
  url: https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz
  hash: md5:03b5dce01913d631647c71ecec9e9cb8

plan: {position: 50, minutes: 60, without_gpu: cpu}
results: {labels: [optimizer, loss, seed], step: epoch, metric: test_accuracy}
sweeps:
  timed:
    alone: true
    grid:
      seed: [0]
      loss: [familywise, cross_entropy]
  replicates:
    grid:
      seed: ${by_profile:{paper:[1,2,3,4],cpu:[1,2,3,4],quick:[1]}}
      loss: [familywise, cross_entropy]
  sgd:
    file: sgd.csv
    grid:
      optimizer: [sgd]
      seed: ${by_profile:{paper:[0,1,2],cpu:[0,1,2],quick:[0,1]}}
      loss: [familywise, cross_entropy]
