defaults:
  - base
  - loss: fitzpatrick_sparsemax
  - _self_

experiment: proportions
dataset: ${by_profile:{paper:emotions,quick:dense}}
encoding: one_hot # Of nominal features with more than two values; or codes, which are integers.
strengths: [1.0e-4, 1.0e-3, 1.0e-2, 1.0e-1, 1.0, 1.0e+1, 1.0e+2, 1.0e+3, 1.0e+4] # Lambda.
validation_share: 0.25
test_share: 0.25 # For a set that has no split.
search_iterations: ${by_profile:{paper:100,quick:10}} # At most, for each lambda.
final_iterations: ${by_profile:{paper:1000,quick:30}}
tolerance: 1.0e-8 # L-BFGS stops when the mean objective changes by less.
threads: 1

sources:
  mulan_url: https://raw.githubusercontent.com/tsoumakas/mulan/43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label
  libsvm_url: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multilabel
  datasets:
    delicious: {labels: 983, rows: [12920, 3185], files: [delicious/delicious-train.arff, delicious/delicious-test.arff]}
    tmc2007-500: {labels: 22, rows: [21519, 7077], files: [tmc2007/tmc2007-500-train.arff, tmc2007/tmc2007-500-test.arff]}
    birds: {labels: 19, rows: [322, 323], files: [birds/birds-train.arff, birds/birds-test.arff]}
    cal500: {labels: 174, rows: [502], files: [cal500/cal500.arff]}
    emotions: {labels: 6, rows: [391, 202], files: [emotions/emotions-train.arff, emotions/emotions-test.arff]}
    flags: {labels: 7, rows: [129, 65], files: [flags/flags-train.arff, flags/flags-test.arff]}
    scene: {labels: 6, rows: [1211, 1196], files: [scene/scene-train.arff, scene/scene-test.arff]}
    yeast: {labels: 14, rows: [1500, 917], files: [yeast/yeast-train.arff, yeast/yeast-test.arff]}
    # The LIBSVM sets are optional. The last two file names are inferred from their sister sets'.
    mediamill: {files: [mediamill/train-exp1.svm.bz2, mediamill/test-exp1.svm.bz2]}
    tmc: {files: [tmc2007_train.svm.bz2, tmc2007_test.svm.bz2]}
    ecthr_a: {files: [ecthr_a_lexglue_tfidf_train.svm.bz2, ecthr_a_lexglue_tfidf_test.svm.bz2]}
    unfair: {files: [unfair_tos_lexglue_tfidf_train.svm.bz2, unfair_tos_lexglue_tfidf_test.svm.bz2]}

plan: {position: 60, minutes: 3}
results: {labels: [dataset, encoding, loss], added: {encoding: one_hot}, metric: test_error}
sweeps:
  table:
    grid:
      dataset: ${by_profile:{paper:${keys:${sources.datasets}},quick:[dense,sparse]}}
      loss: [sparsemax, fitzpatrick_sparsemax, logistic, fitzpatrick_logistic]
  codes: # The only sets that have such features.
    grid:
      encoding: [codes]
      dataset: ${by_profile:{paper:[birds,flags],quick:[dense]}}
      loss: ${sweeps.table.grid.loss}
