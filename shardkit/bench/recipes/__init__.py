"""The training recipe that `--recipe` names: `load` finds it, and `recipe` says how it is run."""
