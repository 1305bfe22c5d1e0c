"""What a `Dataset` holds. The stages read it through its `Composition`.

composition.py  samples chosen from stored datasets, with their weights and labels
combining.py    select, split, join and the other ways to make one composition from others
given.py        the fields that `with_fields` adds
samples.py      single samples, read as they are stored
keys.py         every sample's name
columns.py      one key of every sample's `json` field
"""
