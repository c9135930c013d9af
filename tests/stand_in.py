"""A stand-in for an accelerator: tensors that report the `meta` device, hold real values and note who reads them."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
HOST, DEVICE = torch.device("cpu"), torch.device("meta")
# Operations whose result, or its shape, the host can only know by waiting for the device.
WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.allclose,
    aten.bincount,
    aten.equal,
    aten.histc,
    aten.is_nonzero,
    aten.item,
    aten.masked_select,
    aten.nonzero,
}

reads = []
"""The thread of each read from the device."""


def reads_on_this_thread():
    return reads.count(threading.current_thread())


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        return torch.Tensor._make_wrapper_subclass(
            cls, held.shape, strides=held.stride(), dtype=held.dtype, device=DEVICE
        )

    def __init__(self, held):
        self.held = held

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        to_host = kwargs.get("device") == HOST or (func is aten.copy_.default and args[0].is_cpu)
        by_mask = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        if to_host or by_mask or func.overloadpacket in WAITING:
            reads.append(threading.current_thread())
        if "device" in kwargs:
            kwargs["device"] = HOST
        args, kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
        result = func(*args, **kwargs)
        return result if to_host else tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)


class MetaIsTheDevice(TorchDispatchMode):
    """Within this context `.to("meta")` and `torch.zeros(..., device="meta")` give stand-in tensors too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") != DEVICE or any(isinstance(x, OnDevice) for x in tree_leaves(args)):
            return func(*args, **kwargs)
        return OnDevice(func(*args, **{**kwargs, "device": HOST}))


def move_model(model):
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            moved = torch.nn.Parameter(OnDevice(parameter.detach()), requires_grad=parameter.requires_grad)
            setattr(module, name, moved)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, OnDevice(buffer))
    return model
