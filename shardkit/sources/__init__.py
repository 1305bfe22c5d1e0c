"""What can be packed. `open_source` turns a path into parts that yield samples.

    base         the protocol between a source and the packer
    detect       which files a path means, and of which kind they are
    iterables    samples from Python, whose values `objects` turns into bytes
    one_shot     iterators that a pack has begun, and cannot begin again
    keys         from a source's name for a sample to its key
    imageless    samples that have no image, whose arrays `array_values` finds
    paths        opening a file, on a disk or on a server
    annotations/ masks and boxes
    kinds/       a module for each kind of source, and how to add one
    rules/       every guess at what columns, folders and members mean
    volumes/     listing and reading folders, buckets, tars and zips

The kinds share `files` (a file a sample), `containers` (many samples a file), `tables`,
`label_files`, `class_lists`, `packed`, `names` and `text`. `finder` finds a list's files.
`dataset_cards` reads a README's splits and `split_tables` a table's. `tf_examples` reads TFRecord,
and `arrow_files` parquet and Arrow. `cells` and `spool` keep a large source's listing small.
"""

from shardkit.sources.detect import open_source

__all__ = ["open_source"]
