"""A pytest plugin that runs `gpu` tests on a simulated device: `pytest -p tests.simulated_gpu`.

The device is torch's PrivateUse1 back end. Its tensors have values, computed by the CPU kernels, and follow
CUDA's rules: an operator rejects a mix of devices, and NumPy rejects them. Registration cannot be reverted,
so the plugin needs its own process.
"""

import ctypes
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ppgen.engine.backends import TOOLCHAINS, Backend, Toolchain
from ppgen.families import family
from ppgen.inference.mcmc.stage import CHAIN_COUNTS
from ppgen.program import placement
from ppgen.training import options

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("simulated")
torch.autograd.set_multithreading_enabled(False)
DEVICE, CPU = torch.device("simulated", 0), torch.device("cpu")

DLPACK_DEVICE_TYPES = {"cpu": 1, "simulated": 12}
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def make_alias(tensor, device):
    """View the memory of `tensor` as a tensor on `device`, by editing the device of its DLPack header."""
    capsule = torch._C._to_dlpack(tensor)
    header = (ctypes.c_int32 * 4).from_address(get_capsule_pointer(capsule, b"dltensor"))
    header[2], header[3] = DLPACK_DEVICE_TYPES[device.type], 0
    return torch._C._from_dlpack(capsule)


def to_cpu(tensor):
    if tensor.is_cpu:
        return tensor
    return (
        make_alias(tensor, CPU)
        if tensor.numel()
        else torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    )


def check_devices(op, name, value):
    """CUDA accepts CPU tensors as scalars, as indices and in copies."""
    if isinstance(value, torch.Generator):
        raise RuntimeError(f"Expected a generator on {DEVICE} for {op}, but found one on the CPU.")
    is_index = name == "indices" and "index" in op.__name__
    for tensor in value if isinstance(value, list | tuple) else [value]:
        if (
            torch.is_tensor(tensor)
            and tensor.is_cpu
            and tensor.dim()
            and not is_index
            and op is not aten.copy_.default
        ):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but '{name}' of {op} is on the CPU."
            )


def run_on_cpu(op, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        schema = op._schema
        values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        for name, value in values.items():
            check_devices(op, name, value)
        written = [
            values[a.name]
            for a in schema.arguments
            if a.alias_info and a.alias_info.is_write and a.name in values
        ]
        if op is not aten.copy_.default and any(torch.is_tensor(t) and t.is_cpu for t in written):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} writes to the CPU.")
        aliases = {}
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: aliases.setdefault(id(t), to_cpu(t)), (args, kwargs)
        )
        # The dispatcher passes a wrapped scalar as a number, which only another overload takes.
        has_number = any(
            a.type == torch.TensorType.get() and not torch.is_tensor(values[a.name]) for a in schema.arguments
        )
        result = (op.overloadpacket if has_number else op)(
            *args, **kwargs | ({"device": CPU} if "device" in kwargs else {})
        )
        for tensor in filter(torch.is_tensor, written):
            if (alias := aliases[id(tensor)]).shape != tensor.shape:  # the operator resized its output
                tensor.data = make_alias(alias, DEVICE)
        if schema.returns and schema.returns[0].alias_info:
            return written[0] if len(schema.returns) == 1 else tuple(written)
        return tree_map_only(torch.Tensor, lambda t: make_alias(t, DEVICE), result)


def register_kernels(library):
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # allows `.data =` across devices, as CUDA does
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = name.partition("::")
        if namespace != "aten" or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(name, "CPU") or full_name in ("copy_", "convolution", "convolution_backward"):
            packet, _, overload = full_name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if op.is_view or packet == "set_":
                library.impl(op, lambda *a, op=op, **k: op.redispatch(CPU_KEYS, *a, **k), "PrivateUse1")
            else:
                library.impl(op, lambda *a, op=op, **k: run_on_cpu(op, *a, **k), "PrivateUse1")


def select_device(requested, is_large, default, select=placement.select_device):
    """Apply the real policy on a machine with one GPU."""
    requested, default = (torch.device("cuda", 0) if d == DEVICE else d for d in (requested, default))
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0
    ):
        return DEVICE if select(requested, is_large, default).type == "cuda" else CPU


LIBRARY = torch.library.Library("aten", "IMPL")
register_kernels(LIBRARY)
placement.select_device = options.select_device = family.select_device = select_device
TOOLCHAINS[DEVICE.type], CHAIN_COUNTS[DEVICE.type] = {Backend.REPLAY: Toolchain()}, CHAIN_COUNTS["cpu"]


def pytest_itemcollected(item):
    for node in item.listchain():
        node.own_markers[:] = [marker for marker in node.own_markers if marker.name != "gpu"]
