"""Masks, twins and boxes, on their way to the packer, which moves them with their image.

    files        `--masks`, `--paired` and `--boxes` for a source with a file for each image
    places       which files such a flag means
    boxes        which format those files have: `coco`, `voc`, or `yolo` with its `yolo_config`
    members      `--masks` and `--paired` for a member of a shard or a feature of a record
    from_python  the keys of a sample from Python

`rules.pairs` says which of the files belongs to which image.
"""
