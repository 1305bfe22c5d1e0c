"""Looking into a dataset: what it holds, and whether it is sound. See docs/diagnosing.md."""
