"""`shardkit index`: an index and a manifest beside WebDataset tars, which stay as they are."""
