defaults:
  - base
  - loss: retrieval_cross_entropy
  - optional fastest: ${loss}
  - optimizer: adam # Each task names its own.
  - task: beauty
  - _self_

experiment: catalogues
validations: ${by_profile:{paper:24,quick:6}}
device: cpu
precision: auto # Of the output layer: bfloat16 where the hardware has it; or float32, or bfloat16.
averager: null
stepper:
  fused: ${by:optimizer,{adam:true,adamw:true,adagrad:true}}
  # With torch's 1e-10, the tiny gradients that full cross entropy gives every entity become full
  # steps, and it learns several times as slowly. This value was chosen on its validation score.
  eps: ${by:optimizer,{adagrad:1.0e-7}}

# task=beauty
width: 64
blocks: 2
length: 50
dropout: 0.1
validation_users: 8192 # The test has every user.

# task=wn18rr
rank: 32
n3_weight: 0.1

sources:
  beauty:
    url: https://raw.githubusercontent.com/FeiSun/BERT4Rec/615eaf2004abecda487a38d5b0c72f3dcfcae5b3/data/beauty.txt
    hash: sha256:f480b7a7403852342ffd8f9809bb30697dd669be31813d0e204b698fec86ef49
    lines: {beauty.txt: 353962}
    distinct_items: 54542
  wn18rr:
    url: https://raw.githubusercontent.com/TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca/WN18RR.tar.gz
    hash: sha256:1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060
    lines: {train.txt: 86835, valid.txt: 3034, test.txt: 3134}
    entities: 40943
    relations: 11

plan: {position: 65, minutes: 35}
results:
  labels: [task, loss, criterion.negatives, criterion.samples, criterion.temperature, seed]
  metric: test_score
sweeps:
  wn18rr_options:
    alone: true
    grid:
      - {task: [wn18rr], loss: [cross_entropy]}
      - task: [wn18rr]
        loss: [sampled_softmax]
        criterion.negatives: ${by_profile:{paper:[256,1024,4096],quick:[16]}}
      - task: [wn18rr]
        loss: [retrieval_cross_entropy]
        criterion.samples: ${by_profile:{paper:[16,64,256],quick:[16,256]}}
      - task: [wn18rr]
        loss: [familywise]
        criterion.temperature: ${by_profile:{paper:[8,16,32],quick:[4]}}
  wn18rr_seeds:
    alone: true
    publish: true
    best: {stage: wn18rr_options, each: loss, by: validation_score}
    grid:
      seed: ${by_profile:{paper:[1,2],quick:[1]}}
  beauty_options:
    alone: true
    grid:
      - {task: [beauty], loss: [cross_entropy]}
      - task: [beauty]
        loss: [sampled_softmax]
        criterion.negatives: ${by_profile:{paper:[256,1024,4096],quick:[16]}}
      - task: [beauty]
        loss: [retrieval_cross_entropy]
        criterion.samples: ${by_profile:{paper:[16,64,256],quick:[16,256]}}
      - task: [beauty]
        loss: [familywise]
        criterion.temperature: ${by_profile:{paper:[8,16,32],quick:[4]}}
  beauty_seeds:
    alone: true
    publish: true
    best: {stage: beauty_options, each: loss, by: validation_score}
    grid: ${sweeps.wn18rr_seeds.grid}
