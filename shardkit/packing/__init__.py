"""From a source to a dataset.

pack          the public function; `options` and `config` check its arguments
job           the workers, and what each split needs; `opening` lists the source
split         one split's pack; `repair` and append/ are the other two things to do with one
stages        what all three run: `resize` makes `runs`, and `gather` makes shards of them
destination   all that touches DEST; `workspace` keeps unfinished work in it
result        what is returned; `preview` is a dry run's
index         `shardkit index`, for tars that stay as they are
"""
