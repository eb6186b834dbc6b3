"""A device spec for machines without a GPU: the device `sim`, which computes on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's, and to give them to numpy or to our CPU kernels.
"""

import functools
import os

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.devices.stand_ins import STAND_INS

DEVICE_NAME = "sim"
aten = torch.ops.aten
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
MAY_MIX = (aten._copy_from.default, aten._copy_from_and_resize.default)
TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
VIEWS = ("as_strided", "as_strided_", "view", "view.dtype", "_reshape_alias", "unfold")


class Module(_DummyBackendModule):
    def device_count(self):
        return 1

    def synchronize(self, device=None):
        pass

    def empty_cache(self):
        pass

    def init(self):
        pass

    def memory_allocated(self, device):
        return 0  # Its memory is the CPU's.

    max_memory_allocated = reset_peak_memory_stats = memory_allocated

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def MANUAL_SEED_FN(seed):
    pass


def EMPTY_CACHE_FN():
    pass


def DEVICE_COUNT_FN():
    return 1


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def storage_over(memory):
    device = torch.device(DEVICE_NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    return storage


def point_at(tensor, host):
    memory = host.untyped_storage()
    if getattr(storage := tensor.untyped_storage(), "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = storage_over(memory)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, storage, *layout)


def is_ours(value):
    if isinstance(value, torch.Tensor):
        return not value.is_cpu and not value.is_meta
    return isinstance(value, torch.device) and value.type == DEVICE_NAME


def tree_map(change, value):
    """torch's own would be half of the tests' time."""
    if isinstance(value, dict):
        return {key: tree_map(change, each) for key, each in value.items()}
    return type(value)([tree_map(change, each) for each in value]) if isinstance(value, list | tuple) else change(value)


@functools.cache
def tensor_places(op):
    return [place for place, argument in enumerate(op._schema.arguments) if argument.type == torch.TensorType.get()]


def call(op, args, kwargs):
    """A number in a tensor's place arrives unwrapped, and then needs another overload."""
    unwrapped = any(isinstance(args[place], int | float) for place in tensor_places(op) if place < len(args))
    return (op.overloadpacket if unwrapped else op)(*args, **kwargs)


def run(op, *args, **kwargs):
    tree_map((values := []).append, (args, kwargs))
    checked = [args[0], *args[2:3]] if op.overloadpacket in TAKE_CPU_INDICES else values
    strays = [value for value in checked if isinstance(value, torch.Tensor) and value.dim() and not is_ours(value)]
    if op not in MAY_MIX and (strays or any(isinstance(value, torch.Generator) for value in values)):
        raise RuntimeError(f"{op} was given tensors or generators of two devices.")
    hosts = {id(value): on_host(value) for value in values if isinstance(value, torch.Tensor) and is_ours(value)}
    args, kwargs = tree_map(lambda v: hosts.get(id(v), torch.device("cpu")) if is_ours(v) else v, (args, kwargs))
    if op is aten._copy_from_and_resize.default:
        args[1].resize_as_(args[0])
    result = args[1].copy_(args[0]) if op in MAY_MIX else call(op, args, kwargs)
    given = {id(hosts.get(id(value), value)): value for value in values if isinstance(value, torch.Tensor)}

    def bring_back(host):
        if not isinstance(host, torch.Tensor):
            return host
        tensor = given[id(host)] if id(host) in given else torch._C._acc.create_empty_tensor((0,), host.dtype)
        return point_at(tensor, host) if is_ours(tensor) else tensor

    return tree_map(bring_back, result)


def convolve(x, weight, bias, *options):
    return run(aten.convolution.default, x, weight, bias, *options)


def convolve_backward(gradient, x, weight, *options):
    return run(aten.convolution_backward.default, gradient, x, weight, [len(weight)], *options)


def set_storage(tensor, storage, offset=0, size=None, stride=()):
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return point_at(tensor, host.set_(storage.host) if size is None else host.set_(storage.host, offset, size, stride))


def set_data(tensor, new):
    """torch lets only the devices that it knows take a CPU tensor's place."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor.__torch_function__(torch._C.TensorBase.data.__set__, (), (tensor, new))
    if tensor.device == new.device:
        return torch._C.TensorBase.data.__set__(tensor, new)
    torch._C._swap_tensor_impl(tensor, new.detach().requires_grad_(tensor.requires_grad))


def install():
    _setup_privateuseone_for_python_backend(DEVICE_NAME, Module())
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run, "PrivateUse1")
    for name in VIEWS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        some.impl(name, lambda *args, op=op: op.redispatch(ON_CPU, *args), "PrivateUse1")
    some.impl("set_.source_Storage", set_storage, "PrivateUse1")
    some.impl("set_.source_Storage_storage_offset", set_storage, "PrivateUse1")
    some.impl("convolution_overrideable", convolve, "PrivateUse1")
    some.impl("convolution_backward_overrideable", convolve_backward, "PrivateUse1")
    some.impl("native_group_norm", lambda *args: run(aten.native_group_norm.default, *args), "PrivateUse1")
    for name, stand_in in STAND_INS.items():
        some.impl(name, stand_in, "PrivateUse1")
    torch.accelerator.empty_cache = EMPTY_CACHE_FN
    torch._has_compatible_shallow_copy_type = lambda input, from_: True
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, set_data)
    clone = torch.UntypedStorage.clone  # The device has no allocator.
    torch.UntypedStorage.clone = lambda self: storage_over(clone(self.host)) if hasattr(self, "host") else clone(self)
    torch.sim.libraries = everything, some
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{DEVICE_NAME}:0"
    os.environ.pop("TRITON_INTERPRET", None)  # It is too slow for whole models.


if not hasattr(torch, DEVICE_NAME):
    install()
