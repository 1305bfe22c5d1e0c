"""`Reader.preview`.

peek.py      the next batch, from a pipeline of its own, so that the reader does not move
pictures.py  finds the pictures among a batch's values, and undoes their normalisation
tiles.py     what is drawn of each sample
"""
