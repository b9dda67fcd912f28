defaults:
  - base
  - loss: familywise
  - optimizer: prodigy
  - _self_

experiment: uci
dataset: iris # A set of the collection, or your own CSV file,
label: null # with the name of the column that holds its classes.
device: cpu
averager: null
validation_share: 0.2
iterations: ${by_profile:{paper:[100,300,1000],quick:[10,30,100]}} # A score is recorded at each.
threads: 1

sources:
  url: https://raw.githubusercontent.com/CameronDiao/GLVQ-For-Classification-In-Randomized-NN-And-HDC/dec0fe3169b95a7dc8e224cf1aabcb6be914fc96/data

plan:
  position: 30
  minutes: 4
  collection: [ # Every set but nursery, which the paper leaves out.
    abalone, acute-inflammation, acute-nephritis, adult, annealing, arrhythmia, audiology-std,
    balance-scale, balloons, bank, blood, breast-cancer, breast-cancer-wisc,
    breast-cancer-wisc-diag, breast-cancer-wisc-prog, breast-tissue, car,
    cardiotocography-10clases, cardiotocography-3clases, chess-krvk, chess-krvkp,
    congressional-voting, conn-bench-sonar-mines-rocks, conn-bench-vowel-deterding, connect-4,
    contrac, credit-approval, cylinder-bands, dermatology, echocardiogram, ecoli, energy-y1,
    energy-y2, fertility, flags, glass, haberman-survival, hayes-roth, heart-cleveland,
    heart-hungarian, heart-switzerland, heart-va, hepatitis, hill-valley, horse-colic,
    ilpd-indian-liver, image-segmentation, ionosphere, iris, led-display, lenses, letter,
    libras, low-res-spect, lung-cancer, lymphography, magic, mammographic, miniboone,
    molec-biol-promoter, molec-biol-splice, monks-1, monks-2, monks-3, mushroom, musk-1, musk-2,
    oocytes_merluccius_nucleus_4d, oocytes_merluccius_states_2f, oocytes_trisopterus_nucleus_2f,
    oocytes_trisopterus_states_5b, optical, ozone, page-blocks, parkinsons, pendigits, pima,
    pittsburg-bridges-MATERIAL, pittsburg-bridges-REL-L, pittsburg-bridges-SPAN,
    pittsburg-bridges-T-OR-D, pittsburg-bridges-TYPE, planning, plant-margin, plant-shape,
    plant-texture, post-operative, primary-tumor, ringnorm, seeds, semeion, soybean, spambase,
    spect, spectf, statlog-australian-credit, statlog-german-credit, statlog-heart,
    statlog-image, statlog-landsat, statlog-shuttle, statlog-vehicle, steel-plates,
    synthetic-control, teaching, thyroid, tic-tac-toe, titanic, trains, twonorm,
    vertebral-column-2clases, vertebral-column-3clases, wall-following, waveform,
    waveform-noise, wine, wine-quality-red, wine-quality-white, yeast, zoo]
results: {labels: [dataset, loss, seed], step: iterations, metric: test_accuracy}
sweeps:
  study:
    grid:
      dataset: ${by_profile:{paper:${plan.collection},quick:[iris,wine,breast_cancer,digits]}}
    each:
      seed: ${range:${by_profile:{paper:5,quick:3}}}
      loss: [familywise, cross_entropy]
  other_losses:
    on_request: true
    grid: ${sweeps.study.grid}
    each:
      seed: ${sweeps.study.each.seed}
      loss: [sparsemax, fitzpatrick_sparsemax, logistic, fitzpatrick_logistic]
