"""From a source to a dataset.

pack          the public function; `options` and `config` check its arguments
job           the workers, what each split needs, and the result; `opening` lists the source
build         one split: a first pack, an append or a dry run
  sifting       which samples a dataset has already; `labels` keeps its class numbers
  resize        the source to sorted `runs`, by `transcode` and `annotate`
  gather        runs to shards
  limits        too many bad files, and too little room
repair        damaged files, by the steps of a build
destination   all that touches DEST; `workspace` keeps unfinished work in it
dry_run       what a dry run returns
index         `shardkit index`, for tars that stay as they are
"""
