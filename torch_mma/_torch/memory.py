"""Where a strided tensor's elements lie in memory."""

from torch import Tensor

from .._compat import is_intercepted


class StorageError(ValueError, RuntimeError):
    """A ValueError like the package's others, and a RuntimeError like torch's."""


def check_storage(name: str, x: Tensor) -> None:
    """A tensor keeps its shape when its storage shrinks, as FSDP's weights do between their uses."""
    if is_intercepted(x) or not x.numel():
        return
    last = x.storage_offset() + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride())])
    needed = (last + 1) * x.element_size()
    present = x.untyped_storage().nbytes()
    if present < needed:
        raise StorageError(
            f"{name} of shape {tuple(x.shape)} needs {needed} bytes of storage, but has {present}: "
            "its storage was freed or shrunk, as by untyped_storage().resize_(0)"
        )
