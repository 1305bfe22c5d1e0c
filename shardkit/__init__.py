"""Pack image datasets into sequential tar shards, and stream them into training."""
