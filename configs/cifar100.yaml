defaults:
  - base
  - loss: familywise
  - optimizer: dog
  - _self_

experiment: cifar100
model: cifar # The usual ResNet18 for small images; or torchvision, for the stock one.
epochs: ${by:optimizer,{sgd:${by_profile:{paper:12,cpu:12,quick:2}},other:${by_profile:{paper:200,cpu:30,quick:3}}}}
batch_size: 128
width: ${by_profile:{paper:64,cpu:16,quick:4}} # Of model=cifar, as is the next.
stem_stride: ${by_profile:{paper:1,cpu:2,quick:2}}
padding: 4
device: ${by_profile:{paper:cuda,cpu:cpu,quick:cpu}}
precision: auto # bfloat16 where the hardware has it; or float32, or bfloat16.
clock: wall # Or processor: the time that this run's threads got, which other programs change little.
max_steps: null # Ends each epoch early, to try a recipe out.
note_answers: false # Note which test images are right, a tenth of the way through and at the end.
may_diverge: false # A loss that is not finite then ends the run as a result, and not as a failure.

sources:
  url: https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz
  hash: md5:03b5dce01913d631647c71ecec9e9cb8

# The sweep has about 2,600 epochs, and our target for an H100 is 3 s each.
plan: {position: 50, minutes: 400, without_gpu: cpu, gpu_minutes: 130}
results:
  labels: [model, optimizer, loss, criterion.temperature, seed]
  added: {model: cifar, criterion.temperature: null}
  step: epoch
  metric: test_accuracy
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
  gdtuo:
    file: gdtuo.csv
    profile: ${by_profile:{paper:cpu,cpu:cpu,quick:quick}}
    grid:
      optimizer: [gdtuo]
      device: ["${device}"]
      may_diverge: [true]
      epochs: ${by_profile:{paper:[3],cpu:[3],quick:[2]}}
      seed: [0]
      loss: [familywise, cross_entropy]
  lag:
    file: lag.csv
    profile: ${sweeps.gdtuo.profile}
    publish: true
    grid:
      - optimizer: [dog_batch_norm]
        device: ["${device}"]
        epochs: ${by_profile:{paper:[15],cpu:[15],quick:[2]}}
        seed: ${sweeps.sgd.grid.seed}
        loss: [familywise, cross_entropy]
      - criterion.temperature: [16]
        device: ["${device}"]
        epochs: ${sweeps.lag.grid.0.epochs}
        seed: ${sweeps.sgd.grid.seed}
        loss: [familywise]
  long:
    file: long.csv
    alone: ${by_profile:{paper:true,cpu:false,quick:false}}
    profile: ${by_profile:{paper:paper,cpu:paper,quick:quick}}
    grid:
      model: [torchvision]
      optimizer: [dog_foreach]
      note_answers: [true]
      device: ["${device}"]
      clock: ${by_profile:{paper:[wall],cpu:[processor],quick:[processor]}}
      max_steps: ${by_profile:{paper:[null],cpu:[null],quick:[2]}}
      seed: [0]
      loss: [familywise, cross_entropy]
