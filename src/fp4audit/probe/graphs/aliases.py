"""Stand-ins for the tensors of a capture, which see the same memory and keep none of it alive.

A graph reads and writes fixed addresses. A real reference would change how the job's capture
reuses them.
"""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.te_storage import is_grouped_tensor

# One for each of the job's, since a quantized tensor is known by its storage.
_storages = WeakIdKeyDictionary()


class _Identity:
    """Is shared by the aliases of one object."""


def identity_of(holder: Any) -> Any:
    return getattr(holder, "_identity", holder)


def alias(value: Any, storages: Any = _storages) -> Any:
    """Of a hook's arguments or result. Aliases that share `storages` are known as the same."""
    if type(value) in (list, tuple):
        return type(value)(alias(each, storages) for each in value)
    if type(value) is dict:
        return {key: alias(each, storages) for key, each in value.items()}
    if holder := _holder_class(value):
        copy: Any = object.__new__(holder)
        start = "" if is_grouped_tensor(value) else "_"
        buffers = {name: each for name, each in vars(value).items() if name.startswith(start)}
        vars(copy).update(alias(buffers, storages))
        if isinstance(value, torch.Tensor):
            copy._dtype = value.dtype
        else:
            copy._identity = storages.setdefault(identity_of(value), _Identity())
        return copy
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda:
        return _of_tensor(value, storages)
    return value


def has_moved(tensor: Any) -> bool:
    """Whether this stands for a parameter that has been given other memory since the capture."""
    parameter = getattr(tensor, "parameter", lambda: None)()
    return parameter is not None and parameter.data_ptr() not in (0, tensor.data_ptr())


def _holder_class(value: Any) -> Any:
    """For a quantized tensor of Transformer Engine, the class that is only its buffers."""
    own = (cls for cls in type(value).__mro__ if cls.__module__.startswith("transformer_engine"))
    return next((cls for cls in own if cls.__name__.endswith("TensorStorage")), None)


def _of_tensor(tensor: Any, storages: Any) -> Any:
    own, copy = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if not own.nbytes():
        return copy
    known = storages.get(own)
    if known is None or known.data_ptr() != own.data_ptr():
        make = torch._C._construct_storage_from_data_pointer
        known = storages[own] = make(own.data_ptr(), tensor.device, own.nbytes())
    copy.set_(known, tensor.storage_offset(), tensor.shape, tensor.stride())
    if isinstance(tensor, torch.nn.Parameter):
        copy.parameter = weakref.ref(tensor)
    elif hasattr(tensor, "parameter"):
        copy.parameter = tensor.parameter
    return copy
