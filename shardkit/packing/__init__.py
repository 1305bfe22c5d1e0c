"""From a source to a dataset.

pack          the public function; `options` and `config` check its arguments
job           the workers, what each split needs, and the result
  opening       lists the source; `stamps` tell that it has not changed
  origin        what the manifest notes of the options; `sizing` gives each split its size
  siblings      splits that were packed apart, and share their classes
build         one split: a first pack, an append or a dry run
  comparing     which samples an append adds, by the `known` ones and `sifting`'s keys
  labels        the source's labels as the dataset's
  resize        the source to sorted `runs`, by `transcode`, `annotate`, `twins` and `fields`
  gather        runs to shards
  findings      what stops a pack, with `limits` for bad files and `room` for the disk
repair        damaged files, by the steps of a build
destination   all that touches DEST: `workspace` keeps unfinished work, and `publishing` moves it in
dry_run       what a dry run returns
index         `shardkit index`, for tars that stay as they are; `index_scan` reads one
"""
