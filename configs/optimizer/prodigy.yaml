# @package _global_
# Prodigy with its package's defaults.
optimizer: prodigy
stepper:
  _target_: prodigyopt.Prodigy
averager: null
schedule: null
