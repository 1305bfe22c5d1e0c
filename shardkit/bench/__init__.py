"""`shardkit bench-io`: probes, a verdict and a chart. See docs/diagnosing.md."""
