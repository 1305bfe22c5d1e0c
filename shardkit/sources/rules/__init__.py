"""Every guess at what a source means. "The rules" in docs/sources.md gives the main ones.

    columns      which column of a table is the image, the label, the caption and the split
    folders      which folders are wrappers, splits, parts and classes
    rows         which image a row of a separate table means
    splits       which split a file of many samples, or a row of a table, belongs to
    members      which files of a tar make a sample
    pairs        which mask, twin or file of boxes belongs to an image
    twins        which folders hold versions of the same pictures, and not classes
    array_files  whether `.npy` files are a sample each, or stacks of images
    sanity       warnings of results that are rarely meant

The rules judge names and values, and open no file. Where they cannot tell, they raise or warn, and
name the flag that settles it.
"""
