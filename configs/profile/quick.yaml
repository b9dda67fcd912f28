# @package _global_
# Seconds of work on stand-in data. It checks the pipeline, and says nothing about the claims.
profile: quick
stand_in: true
