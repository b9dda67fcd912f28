defaults:
  - submitit_slurm

timeout_min: 720
cpus_per_task: 2
mem_gb: 8
max_num_timeout: 3
