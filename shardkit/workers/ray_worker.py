"""Imported by each worker of the private Ray as it starts, and by nothing else."""

from ray.util import serialization_addons

# Tasks and results travel as bytes. This would import pyarrow, pydantic and starlette for them.
vars(serialization_addons)["apply"] = lambda _: None
