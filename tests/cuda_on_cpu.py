"""Two of CUDA's rules, imitated on a CPU: what a graph does to a program, and what autocast keeps in fp32."""

import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffusion_kit.planning import placement
from diffusion_kit.practice import selftest
from diffusion_kit.update import replay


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
            for tensor, before in reversed(self.overwritten):
                tensor.data.copy_(before)
            self.overwritten = []

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, results in self.steps:
            for memory, value in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(memory) and memory is not value:
                    memory.data.copy_(value)


def imitate_graphs(patch):
    "`patch` is a `setattr`. Streams and memory pools are not imitated."
    stream = SimpleNamespace(wait_stream=lambda other: None)
    watcher = OnEachWait(lambda operation: warnings.warn("called a synchronizing CUDA operation", stacklevel=1))
    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=Graph.recording,
        graph_pool_handle=object,
        Stream=lambda device: stream,
        current_stream=lambda: stream,
        stream=lambda stream: nullcontext(),
        device=lambda device: nullcontext(),
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda mode: watcher.__enter__() if mode else watcher.__exit__(None, None, None),
    )

    class Torch:
        "The real one, but for `cuda`; and only the replay module sees it."

        def __getattr__(self, name):
            return cuda if name == "cuda" else getattr(torch, name)

    patch(replay, "torch", Torch())
    for module in (replay, placement, selftest):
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
