defaults:
  - profile: paper
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
threads: null # Every core, or one for each worker of a parallel sweep.

# How and where a run is made. These keys are not part of its identity.
runs_dir: runs
data_dir: ${oc.env:DATA_DIR,data}
download: ${oc.decode:${oc.env:DOWNLOAD,true}}
force: false # Run again what has finished.
reuse: false # Accept runs and checkpoints that other code made.
alone: false # The clock will be reported, so no other run may share the machine.
each: {} # Lists of values that one job loops over, such as each.seed=[0,1].
sources: {} # Where the data are downloaded from.

# The declared sweep, which `make` runs and from which results/ is collected. Each stage has:
#   grid        lists of values, with a job for each point; or a list of such grids
#   each, alone as above
#   on_request  true if it runs only when `stages` names it
#   profile     the profile of its runs, if not the one asked for
#   needs_gpu   true if it is left out where there is neither a GPU nor Slurm
#   file        the file in results/ for what it logs, if not curves.csv
#   best        {stage: S, each: KEY, by: METRIC}: the grid is run with the settings of the run of
#               stage S that logged the highest METRIC, for each value of KEY
#   publish     true if the results so far are collected and published when it ends
sweeps: {}
stages: null # The names of the stages to run, if not all.

plan:
  position: 100 # Experiments run, and stand in the report, in this order.
  minutes: null # On two cores of an AMD EPYC (Zen 5), from nothing.
  without_gpu: null # The profile that `make` runs for `paper` where there is no GPU.
  gpu_minutes: null # What such an experiment should take on an H100.

results:
  labels: [seed] # The keys that tell the declared runs apart.
  added: {} # Labels that earlier results lack, each with its value in those.
  step: step # The name of the step's column.
  part: profile # Results with different values of this key stand side by side.
  metric: null # What a sweep compares at its end.

hydra:
  output_subdir: null
  run:
    dir: ${runs_dir}
  sweep:
    dir: ${runs_dir}/sweeps/${experiment}-${now:%Y%m%d-%H%M%S-%f}
  job:
    name: ${experiment}
