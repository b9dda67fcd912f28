defaults:
  - base
  - loss: familywise
  - optimizer: gdtuo
  - _self_

experiment: mnist
# The recipe in gdtuo's README.
hidden: 128
last_tanh: true
batch_size: 256
epochs: 5
tests_per_epoch: 5
device: cpu
averager: null

sources:
  url: https://ossci-datasets.s3.amazonaws.com/mnist
  hashes: # Of the gzip files.
    train-images-idx3-ubyte: md5:f68b3c2dcbeaaa9fbdd348bbdeb94873
    train-labels-idx1-ubyte: md5:d53e105ee54ea40749a09fcbcd1e9432
    t10k-images-idx3-ubyte: md5:9fb629c4189551a2d022fa330f9573f3
    t10k-labels-idx1-ubyte: md5:ec29112dd5afa0611ce80d1b7f02629c

plan: {position: 40, minutes: 5}
results: {labels: [loss, last_tanh, seed], metric: test_accuracy}
sweeps:
  recipe:
    alone: true
    grid:
      seed: ${range:${by_profile:{paper:10,quick:2}}}
      loss: [familywise, cross_entropy]
  ablation:
    alone: true
    grid:
      last_tanh: [false]
      seed: ${sweeps.recipe.grid.seed}
      loss: ${sweeps.recipe.grid.loss}
  other_losses:
    grid:
      loss: [sparsemax, fitzpatrick_sparsemax, logistic, fitzpatrick_logistic]
      last_tanh: [true, false]
    each:
      seed: ${sweeps.recipe.grid.seed}
