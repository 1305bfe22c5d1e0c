"""From the text of `--recipe` to a recipe: a standard one, or an object in the user's code."""

import contextlib
import functools
import importlib
import inspect
import operator
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from shardkit.bench.recipes.recipe import Recipe
from shardkit.bench.recipes.standard import NATIVE, STANDARD
from shardkit.errors import UsageError
from shardkit.imaging.levels import IMAGENET

_ARGUMENTS = (
    *("crop", "augment", "views", "transform", "upscale"),
    *("normalize", "dtype", "masks", "boxes"),
)
_MODULE = "shardkit_recipe"  # not `__main__`, so that a training script does not start to train


def load_recipe(text: str, for_folders: bool) -> Recipe:
    """`for_folders` asks for steps that run on PIL images too, where there is a choice."""
    try:
        if ":" in text:
            return Recipe(text, _as_arguments(_users_object(*text.rsplit(":", 1))))
        return _standard(text, for_folders)
    except UsageError as error:
        raise UsageError(f"--recipe {text}: {error}") from None


def _standard(text: str, for_folders: bool) -> Recipe:
    spellings = {name.replace("_", ""): name for name in STANDARD}
    name = spellings.get(text.lower().replace("_", "").replace("-", ""))
    if name is None:
        raise UsageError(
            f"choose one of {', '.join(STANDARD)}, or name your own as FILE.py:NAME or MODULE:NAME."
        )
    steps: Any = NATIVE
    if for_folders:
        with contextlib.suppress(ImportError):
            steps = importlib.import_module("torchvision.transforms")
    try:
        views = STANDARD[name](steps)
    except ImportError as error:
        raise UsageError(f"it needs timm and PyTorch, so install them: {error}.") from None
    normalize = None if all(map(callable, views)) else IMAGENET
    return Recipe(name, {"views": views, "normalize": normalize})


def _users_object(where: str, name: str) -> Any:
    if not (where and name):
        raise UsageError("name your own as FILE.py:NAME or MODULE:NAME.")
    is_file = where.endswith(".py") or os.sep in where
    path = os.path.abspath(os.path.expanduser(where))
    if is_file and not (path.endswith(".py") and os.path.isfile(path)):
        raise UsageError(f"there is no Python file {where}.")
    sys.path.insert(0, os.path.dirname(path) if is_file else os.getcwd())  # as Python does
    with _users_code(f"importing {where}"):
        module = _import_file(path) if is_file else importlib.import_module(where)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        raise UsageError(
            f"{where} has no {name}. It must be made at the top level, and not under "
            '`if __name__ == "__main__"`.'
        ) from None
    if _makes_it(found):
        with _users_code(f"calling {name}()"):
            return found()
    if isinstance(found, type):
        raise UsageError(f"{name} is a class that takes arguments. Name an object made from it.")
    return found


def _import_file(path: str) -> ModuleType:
    spec = spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    module = sys.modules[_MODULE] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    """It sees none of this command's arguments, and its failure is told in a line."""
    # Or asking whether there is a GPU would keep the probes, which are forked, from using it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except SystemExit:
        raise UsageError(
            f'{doing} ended the program. Put what a script does under `if __name__ == "__main__"`.'
        ) from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = __file__, contextlib.__file__, importlib.__file__, "<frozen "
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = f" at line {theirs[0].lineno} of {theirs[0].filename}" if theirs else ""
        raise UsageError(f"{doing} failed{place}: {type(error).__name__}: {error}") from None
    finally:
        sys.argv = arguments


def _makes_it(found: Any) -> bool:
    """Whether it can be called without arguments, and so is no transform itself."""
    if not (inspect.isroutine(found) or isinstance(found, type | functools.partial)):
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return False
    return True


def _as_arguments(found: Any) -> dict[str, Any]:
    if found is None:
        raise UsageError("it is None, and not a pipeline.")
    if not isinstance(found, Mapping):
        several = isinstance(found, list | tuple) and found and all(map(_is_pipeline, found))
        return {"views" if several else "augment": found}
    if others := [repr(key) for key in found if key not in _ARGUMENTS]:
        raise UsageError(
            f"a dict holds a Reader's {', '.join(_ARGUMENTS)}, and not {', '.join(others)}."
        )
    return dict(found)


def _is_pipeline(value: Any) -> bool:
    return isinstance(value, list | tuple) or type(value).__name__ in ("Compose", "Sequential")
