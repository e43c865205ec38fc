"""An emulation of Apple's MPS device on the CPU, which raises where the real device would.

Tensors stay in host memory, and their storages are tagged. The emulation checks for mixed devices, generators of the
wrong device, float64, asynchronous copies of host temporaries, and operators without an MPS kernel. It shows nothing
about numerical results or speed on the real device.
"""

import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.resources import files
from unittest import mock

import torch
import yaml
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

MPS = torch.device("mps", 0)
CPU = torch.device("cpu")
_HOST_READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "equal",
    "allclose",
    "unique",
}
_MAY_MIX_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "reshape_as", "expand_as"}
_HostGenerator = torch.Generator
# Shared by all emulations, since the library caches constant tensors per device.
_device_storages = weakref.WeakSet()
_checked_signatures = set()


class EmulationError(BaseException):
    """Not an `Exception`, so that the code under test cannot catch it."""


class _Generator(_HostGenerator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.emulated_device = MPS if torch.device(device).type == "mps" else CPU
        return generator

    @property
    def device(self):
        return self.emulated_device


@cache
def _load_operators_without_kernel():
    """Return the names of the ATen operators that have device-specific kernels, but none for MPS."""
    source = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(source.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        keys = ",".join(entry.get("dispatch", ()))
        if "MPS" in keys.replace("SparseMPS", "").replace("SparseCsrMPS", "") or "Composite" in keys:
            return True
        return has_kernel(entries[entry["structured_delegate"]]) if "structured_delegate" in entry else not keys

    return {name for name, entry in entries.items() if not has_kernel(entry) and "cpu" not in name}


def _list_tensors(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class _KernelCheck(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().removeprefix("aten::") in _load_operators_without_kernel():
            raise EmulationError(f"{func.name()} has no MPS kernel.")
        return func(*args, **(kwargs or {}))


class EmulatedDevice(TorchFunctionMode):
    """Intercepts torch calls, and tags the results of those on the device.

    Attributes:
        host_read_count: The number of operations that made the host wait for the device.
    """

    def __init__(self):
        super().__init__()
        self.host_read_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu", "is_mps"):
            device = self._get_device(args[0])
            return {"device": device, "is_cpu": device == CPU, "is_mps": device == MPS}[func.__self__.__name__]
        if name in ("to", "cpu", "type_as"):
            return self._transfer(name, args, kwargs)
        tensors = _list_tensors((*args, *kwargs.values()))
        on_device = any(self._get_device(tensor) == MPS for tensor in tensors)
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            was_on_device = on_device
            on_device = torch.device(kwargs.pop("device")).type == "mps"
            if name in ("as_tensor", "asarray") and not (was_on_device and on_device):
                func = lambda *args, convert=func, **kwargs: convert(*args, **kwargs).clone()  # noqa: E731
        elif name in ("__getitem__", "__setitem__", "copy_"):
            on_device = self._check_indexing(name, args, tensors)
        elif on_device and name not in _MAY_MIX_DEVICES:
            self._check_same_device(name, tensors)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device == MPS) != on_device:
            raise EmulationError(f"{name} received a generator on {generator.device}.")
        if not on_device:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise EmulationError("A tensor on the device was converted to NumPy.")
        self.host_read_count += name in _HOST_READS
        # The check is slow, and a function calls the same operators for the same kinds of arguments.
        signature = func, *map(type, args), *kwargs
        with nullcontext() if signature in _checked_signatures and name not in ("grad", "backward") else _KernelCheck():
            result = func(*args, **kwargs)
        _checked_signatures.add(signature)
        return self._tag(name, result)

    def _get_device(self, tensor):
        tensor = torch.func.debug_unwrap(tensor)
        return MPS if tensor.layout == torch.strided and tensor.untyped_storage() in _device_storages else CPU

    def _tag(self, name, result):
        for value in _list_tensors(result):
            if value.dtype == torch.float64:
                raise EmulationError(f"{name} created a float64 tensor on the device.")
            _device_storages.add(torch.func.debug_unwrap(value).untyped_storage())
        return result

    def _check_same_device(self, name, tensors):
        if any(tensor.ndim and self._get_device(tensor) == CPU for tensor in tensors):
            raise EmulationError(f"{name} received tensors on both devices.")

    def _check_indexing(self, name, args, tensors):
        """A tensor on the device may be indexed from the host, but not the reverse."""
        on_device = self._get_device(args[0]) == MPS
        indices = _list_tensors(args[1]) if name != "copy_" else []
        if not on_device and any(index.ndim and self._get_device(index) == MPS for index in indices):
            raise EmulationError("A host tensor was indexed with a tensor on the device.")
        if (
            name == "__setitem__"
            and indices
            and isinstance(args[2], Tensor)
            and len(set(map(self._get_device, (args[0], args[2])))) > 1
        ):
            self._check_same_device(name, [args[0], args[2]])
        self.host_read_count += on_device and any(index.dtype == torch.bool for index in indices)
        return on_device

    def _transfer(self, name, args, kwargs):
        tensor, *options = args
        source = self._get_device(tensor)
        target = CPU if name == "cpu" else kwargs.pop("device", None)
        if options and isinstance(options[0], Tensor):
            target = self._get_device(options[0])
            options[0] = options[0].dtype
        elif options and isinstance(options[0], str | torch.device | None):
            target = options.pop(0)
        target = source if target is None else MPS if torch.device(target).type == "mps" else CPU
        if source == CPU and target == MPS and kwargs.get("non_blocking"):
            raise EmulationError("A non_blocking copy to MPS may read the host tensor after it has been freed.")
        dtype = options[0] if options and options[0] is not None else kwargs.pop("dtype", None) or tensor.dtype
        if source == MPS and dtype == torch.float64:
            raise EmulationError("A tensor on the device was converted to float64.")
        self.host_read_count += source == MPS and target == CPU
        result = tensor.to(dtype, **kwargs | {"copy": source != target or kwargs.get("copy", False)})
        return self._tag(name, result) if target == MPS else result


@contextmanager
def emulate_mps():
    """Inside the block, `"mps"` is a usable device for torch and for Lightning."""
    with (
        mock.patch("torch.Generator", _Generator),
        mock.patch("lightning.pytorch.accelerators.MPSAccelerator.is_available", return_value=True),
        mock.patch("lightning.fabric.accelerators.MPSAccelerator.is_available", return_value=True),
        mock.patch("torch.mps.get_rng_state"),
        mock.patch("torch.mps.set_rng_state"),
        mock.patch("torch.mps.recommended_max_memory", return_value=8 << 30),
        mock.patch("torch.mps.current_allocated_memory", return_value=0),
        mock.patch("torch.mps.driver_allocated_memory", return_value=0),
        EmulatedDevice() as emulation,
    ):
        yield emulation
