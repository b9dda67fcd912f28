defaults:
  - profile: paper
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0

# How and where a run is made. These keys are not part of its identity.
runs_dir: runs
data_dir: ${oc.env:DATA_DIR,data}
download: ${oc.decode:${oc.env:DOWNLOAD,true}}
force: false # Run again what has finished.
threads: null # Every core, or one for each worker of a parallel sweep.
alone: false # The clock will be reported, so no other job may share the machine.
each: {} # Lists of values that one job loops over, such as +each.seed=[0,1].
sources: {} # Where the data are downloaded from.

# The declared sweep, from which results/ is collected. A stage has a job for each point of its
# `grid`. A stage may also set `each` and `alone`.
sweeps: {}
stages: ${oc.dict.keys:sweeps}

hydra:
  output_subdir: null
  run:
    dir: ${runs_dir}
  sweep:
    dir: ${runs_dir}/sweeps/${experiment}-${now:%Y%m%d-%H%M%S-%f}
  callbacks:
    outcomes:
      _target_: experiments.base.outcomes.Listener
