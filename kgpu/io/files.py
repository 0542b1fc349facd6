"""What both formats ask of a file: a write that is whole or not at all, and errors that name it."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO

from kgpu.core.arrays import is_traced

type Path = str | bytes | os.PathLike


@contextlib.contextmanager
def naming(verb: str, path: Path) -> Iterator[None]:
    """Put the file's name in front of any `ValueError`."""
    start = f"cannot {verb} '{os.fsdecode(path)}'"
    try:
        yield
    except RecursionError:
        raise ValueError(f"{start}: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{start}: {error}") from error.__cause__


def check_model(model: Any) -> None:
    """Refuse whatever is not one fitted model with known values."""
    if hasattr(model, "model_"):
        raise TypeError(
            f"model is a scikit-learn estimator ({type(model).__name__}): save its model_, or pickle it whole"
        )
    if not hasattr(model, "require_single"):
        raise TypeError(
            f"model must be a fitted model, such as kgpu.SVC().fit(X, y), but is a {type(model).__name__}"
        )
    if is_traced(model):
        raise ValueError("the model is traced: save it outside jit, vmap and grad")
    model.require_single()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    name = os.fsdecode(path)
    if name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(name)):
        with open(name, "wb") as file:  # A pipe or a device must stay what it is. A directory raises.
            yield file
        return
    target = os.path.realpath(name)  # A link stays a link.
    draft = os.path.join(os.path.dirname(target), f".kgpu-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(target):
                if not os.access(target, os.W_OK):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None  # The draft's name would mean nothing.
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
