"""A reader in an order of the caller's own.

samplers.py   the caller's object: its epoch, its state, and whether it repeats itself
feed.py       one pass over it, drawn a little ahead of the loop, as a schedule for the stages
resuming.py   which feed belongs to a position, and what a state holds of it
stand_ins.py  what trainers find on a reader that has no sampler
"""
