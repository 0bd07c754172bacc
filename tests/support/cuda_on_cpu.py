"""CUDA's rules, imitated on a CPU with real numbers: graphs, autocast, and a T4 that tensors must be moved to.

Not imitated: kernels, streams, memory and its pools, bitsandbytes, and devices inside the backward pass.
"""

import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from internals import Replay, hardware, replay, selftest, wants_replay
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
WAIT_WARNING = "called a synchronizing CUDA operation"


def without_function_modes(function):
    "The imitation's own work must not be taken for the program's."

    def plain(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return plain


def needs_the_host(operation, args):
    "Reading a value back, a result whose shape depends on values, or a tensor made from Python's numbers."
    name = operation.overloadpacket.__name__
    by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    return (
        torch.Tag.data_dependent_output in operation.tags
        or by_mask
        or name in ("nonzero", "masked_select", "lift_fresh")
    )


class OnEachWait(TorchDispatchMode):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if needs_the_host(operation, args):
            self.action(operation)
        return operation(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """Recording leaves memory as it was. A replay repeats the operations on the very same memory, with no Python,
    so a number, a branch or a tensor that is not copied into an input keeps its old value."""

    def __init__(self):
        super().__init__()
        self.steps, self.overwritten = [], []

    @without_function_modes
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if needs_the_host(operation, args):
            raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(value)]
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.steps.append(
                (operation, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    @contextmanager
    def recording(self, pool=None, stream=None):
        try:
            with self:
                yield
        finally:
            self.restore()

    @without_function_modes
    def restore(self):
        while self.overwritten:
            tensor, before = self.overwritten.pop()
            tensor.data.copy_(before)

    @without_function_modes
    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, results in self.steps:
            for memory, value in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(memory) and memory is not value:
                    memory.data.copy_(value)


class Except(SimpleNamespace):
    "The module `real`, except for the given attributes."

    def __getattr__(self, name):
        return getattr(self.real, name)


def graph_functions():
    stream = SimpleNamespace(wait_stream=lambda other: None)
    return {
        "CUDAGraph": Graph,
        "graph": Graph.recording,
        "graph_pool_handle": object,
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
        "device": lambda device: nullcontext(),
        "get_sync_debug_mode": lambda: 0,
    }


def imitate_graphs(patch):
    "Graphs alone, for a run whose device is the CPU. `patch` is a `setattr`."
    watcher = OnEachWait(lambda operation: warnings.warn(WAIT_WARNING, stacklevel=1))
    cuda = SimpleNamespace(**graph_functions())
    cuda.set_sync_debug_mode = lambda mode: watcher.__enter__() if mode else watcher.__exit__(None, None, None)
    patch(replay, "torch", Except(real=torch, cuda=cuda))
    for module in {sys.modules[user.__module__] for user in (Replay, wants_replay, selftest)}:
        patch(module, "can_record", lambda device: True)
    return cuda


class CudaAutocastRules(TorchFunctionMode):
    "Under autocast, CUDA runs these in fp32, and a CPU does not."

    IN_FP32 = {"layer_norm", "group_norm", "softmax", "pow", "rsqrt", "exp", "log", "sum", "interpolate"}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if torch.is_autocast_enabled("cpu") and function.__name__ in self.IN_FP32:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
            )
        return function(*args, **kwargs or {})


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@without_function_modes
def is_on_gpu(tensor):
    return not tensor.is_meta and getattr(tensor.untyped_storage(), "is_on_gpu", False)


@without_function_modes
def put_on_gpu(tree):
    "The mark is on the storage, so that views and `.data` share it."
    for tensor in tensors_in(tree):
        if not tensor.is_meta:
            tensor.untyped_storage().is_on_gpu = True
    return tree


def is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class PretendGpu(TorchFunctionMode):
    """Marked tensors say that they are on cuda:0, so the package and the libraries take their CUDA branches.
    What CUDA refuses is raised and kept in `faults`, since the package catches some errors."""

    READS = {"item", "tolist", "nonzero", "equal", "masked_select", "unique"}
    READS |= {"__bool__", "__int__", "__float__", "__index__"}
    SHAPE_ONLY = {"view_as", "expand_as", "reshape_as", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
    UNCHECKED = {"_has_compatible_shallow_copy_type", "__set__", "backward", "is_set_to", "_parse_to"}

    def __init__(self):
        super().__init__()
        self.warns_of_waits = self.is_recording = False
        self.faults = []
        self.attention = {True: Counter(), False: Counter()}  # the kinds of calls, by whether they were recorded

    def refuse(self, message):
        self.faults.append(message + "\n" + "".join(traceback.format_stack(limit=10)))
        raise RuntimeError(message)

    def wait(self, reason):
        if self.is_recording:
            self.refuse(f"operation not permitted when stream is capturing ({reason})")
        if self.warns_of_waits:
            frames = reversed(traceback.extract_stack())
            caller = next(frame for frame in frames if frame.filename != __file__ and "/torch/" not in frame.filename)
            warnings.warn_explicit(WAIT_WARNING, UserWarning, caller.filename, caller.lineno)

    @contextmanager
    def recording(self, graph, pool=None, stream=None):
        self.is_recording = True
        try:
            with graph.recording():
                yield
        finally:
            self.is_recording = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, args[0])
        if function is torch.device or name in self.UNCHECKED:
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move(name, *args, **kwargs)
        tensors = tensors_in((args, kwargs))
        uses_gpu = any(map(is_on_gpu, tensors))
        if name == "pin_memory":
            return self.refuse("cannot pin a CUDA tensor") if uses_gpu else args[0].clone()
        if kwargs.get("generator") is not None and (uses_gpu or is_cuda(kwargs.get("device"))):
            self.refuse("Expected a 'cuda' device type for generator but found 'cpu'")
        if kwargs.get("device") is not None:
            return self.make(function, name, uses_gpu, args, kwargs)
        if not uses_gpu:
            return function(*args, **kwargs)
        self.check(name, tensors, args, kwargs)
        result = function(*args, **kwargs)
        if is_on_gpu(tensors[0]) or name not in ("__getitem__", *self.SHAPE_ONLY):
            put_on_gpu([tensor for tensor in tensors_in(result) if not any(tensor is given for given in tensors)])
        return result

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if is_on_gpu(tensor) and name in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        return put_on_gpu(getter(tensor)) if is_on_gpu(tensor) and name == "grad" else getter(tensor)

    def move(self, name, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        device, dtype, is_async = {"cuda": CUDA, "cpu": CPU}.get(name), None, False
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = CUDA if is_on_gpu(args[0]) else args[0].device, args[0].dtype
        elif name == "to" and isinstance(kwargs.get("device", args[0] if args else None), int):
            device = CUDA
        elif name == "to":
            device, dtype, is_async, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else is_cuda(device)
        crosses = to_gpu != is_on_gpu(tensor) and str(device) != "meta"
        if crosses and (self.is_recording or not is_async):
            self.wait("a copy between the host and the device")
        real_device = CPU if to_gpu else device or tensor.device
        moved = tensor.to(real_device, dtype or tensor.dtype, copy=copy or crosses, memory_format=memory_format)
        return put_on_gpu(moved) if to_gpu else moved

    def make(self, function, name, uses_gpu, args, kwargs):
        "A function that is told its result's device."
        if not is_cuda(kwargs["device"]):
            made = function(*args, **kwargs)
            return made.clone() if is_on_gpu(made) else made
        is_upload = name == "new_tensor" or (name in ("tensor", "as_tensor", "asarray") and not uses_gpu)
        if is_upload:
            self.wait("a tensor made from the host's values")
        made = function(*args, **kwargs | {"device": CPU})
        return put_on_gpu(made.clone() if is_upload else made)

    def check(self, name, tensors, args, kwargs):
        "Of a call in which some tensor is on the GPU."
        on_host = [tensor for tensor in tensors if not is_on_gpu(tensor) and not tensor.is_meta and tensor.ndim]
        if name in ("numpy", "__array__"):
            self.refuse("can't convert cuda:0 device type tensor to numpy")
        if name in self.READS or (name == "copy_" and is_on_gpu(args[0]) != is_on_gpu(args[1])):
            self.wait(name)
        elif name in ("__getitem__", "__setitem__"):
            self.check_index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],), on_host)
        elif on_host and name not in self.SHAPE_ONLY:
            self.refuse(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})")
        is_mixed = len({tensor.dtype for tensor in tensors}) > 1
        if name in ("layer_norm", "group_norm") and is_mixed and not torch.is_autocast_enabled("cpu"):
            self.refuse(f"{name} takes no mixed dtypes on CUDA")
        if name == "scaled_dot_product_attention" and torch.is_grad_enabled():
            mask = kwargs.get("attn_mask", args[3] if len(args) > 3 else None)
            kind = "masked" if mask is not None else "causal" if kwargs.get("is_causal") else "plain"
            self.attention[self.is_recording][kind] += 1

    def check_index(self, tensor, index, on_host):
        indices = tensors_in(index)
        if not is_on_gpu(tensor) and any(is_on_gpu(part) and part.ndim for part in indices):
            self.refuse("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        has_list = any(isinstance(part, list) for part in index)
        if on_host or has_list or any(part.dtype == torch.bool or not part.ndim for part in indices):
            self.wait("indexing")


@contextmanager
def pretend_t4(memory=14.7 * 2**30):
    "Inside this, `train` finds a T4. It gives the `PretendGpu`."

    gpu = PretendGpu()
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5, total_memory=memory)
    cuda = graph_functions() | {
        "graph": gpu.recording,
        "is_current_stream_capturing": lambda: gpu.is_recording,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "warns_of_waits", bool(mode)),
        "get_device_properties": lambda device: card,
        "get_arch_list": lambda: ["sm_75"],
        "device_count": lambda: 1,
        "mem_get_info": lambda device=None: (memory, memory),
        "max_memory_reserved": lambda device: 0,
    }
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__
    with pytest.MonkeyPatch.context() as patch, gpu, CudaAutocastRules():
        for name, value in cuda.items():
            patch.setattr(torch.cuda, name, value)
        # Only our own look at the hardware finds CUDA available. The libraries would call the driver.
        patch.setattr(hardware, "torch", Except(real=torch, cuda=Except(real=torch.cuda, is_available=lambda: True)))
        patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k))
        patch.setattr(torch.amp.GradScaler, "__init__", lambda self, device="cpu", **k: scaler(self, "cpu", **k))
        yield gpu
