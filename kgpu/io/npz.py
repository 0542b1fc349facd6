"""`save` and `load`."""

from typing import Any

from kgpu.io import archive
from kgpu.io.files import Path, check_model, naming, replacing
from kgpu.io.models import read_model, write_model
from kgpu.io.record import Record, Store
from kgpu.kernels.base import Kernel


def save(model: Any, path: Path) -> None:
    """Write a fitted model to one `.npz` file, without pickle. Every later release can `load` it.

    `path` is used as it is, with no suffix added. If the save fails, a file that was there stays whole.
    """
    with naming("save", path):
        check_model(model)
        store = Store()
        description = write_model(model, store)
        try:
            read_model(Record(description, dict(store.arrays)), model.kernel)
        except ValueError as error:
            raise ValueError(f"the file would not load: {error}") from None
    with replacing(path) as file:
        archive.write(file, description, store.arrays)


def load(path: Path, like: Any = None) -> Any:
    """The model that `save` wrote. Nothing that the file names is imported or called.

    Args:
        like: a learner, model or kernel that supplies the code of a `Custom` or `Warped` kernel, or of a
            kernel class of your own. Every number comes from the file.

    Raises:
        ValueError: if the file is damaged, is not a model, or has a newer format.
    """
    kernel = like if like is None or isinstance(like, Kernel) else getattr(like, "kernel", like)
    if kernel is not None and not isinstance(kernel, Kernel):
        raise TypeError(f"like must be a learner, a model or a kernel, but is a {type(like).__name__}")
    with naming("load", path), open(path, "rb") as file:
        return read_model(Record(*archive.read(file)), kernel)
