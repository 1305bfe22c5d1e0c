"""`shardkit bench-io`, in three steps.

`probe` measures each path into `findings`, `judge` says what they mean, and `report` and `chart`
show both. `recipes` has what the probes do with each picture.
"""
