"""A pretend GPU, on which the product's CUDA code runs unchanged and computes real numbers.

Its tensors are CPU tensors whose storage is on a list, and which say that they are on `cuda:0`.
It refuses what CUDA refuses: tensors of both sides in one operator, a generator of the other side,
`numpy()`, and any wait for the GPU during a capture. A graph repeats the operators that it
captured, and none of their Python.

It cannot test CUDA's kernels and their rounding, cuDNN's choice of algorithms, workspaces, the
allocator, a graph that reads freed memory, races between streams, other processes on the GPU, or
speed. It does not compile, so Inductor is tested on the CPU alone, and Triton not at all.
"""

import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.stored import Stored
from fade_flower.core.training.streaming.paged import Paged
from fade_flower.federation.node import runtime, workers
from fade_flower.federation.node import train as node_train

aten = torch.ops.aten
CUDA, GIB = torch.device("cuda", 0), 2**30
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
FROM_VALUES = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXERS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm}


def tensors_among(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(*value)
    return found


def is_cuda(device):
    return torch.device(device).type == "cuda"


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_cuda = is_cuda(device)


class Autocast(torch.autocast):
    def __init__(self, device_type, *args, **options):
        super().__init__("cpu", *args, **options)


class Graph:
    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def replay(self):
        """Each result goes where the captured one lies, so that later operators read it there."""
        self.gpu.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for operator, args, kwargs, captured in self.calls:
                args = [each.detach() if isinstance(each, Tensor) else each for each in args]
                results = tensors_among(self.gpu.compute(operator, args, kwargs))
                for old, new in zip(captured, results, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class _ThreadState(threading.local):
    makes_on_gpu = False
    """Where an operator without tensors puts its result."""
    capture = None


class PretendGpu:
    def __init__(self):
        self.free, self.captures, self.replays = 8 * GIB, 0, 0
        self.rounding = 0
        """The relative error of each product and convolution. It differs from call to call."""
        self.refusals = []
        """Kept, since the product may catch the error and step down."""
        self.storages, self.thread = weakref.WeakSet(), _ThreadState()
        self.generator, self.errors = Generator(CUDA), Generator().manual_seed(0)

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self.storages

    def place(self, tensor):
        with torch._C.DisableTorchFunction():
            self.storages.add(tensor.untyped_storage())
        return tensor

    def allocated(self):
        return sum(storage.nbytes() for storage in self.storages)

    def refuse(self, why):
        self.refusals.append(why)
        raise RuntimeError(why)

    def wait(self, what="a stream"):
        if self.thread.capture is not None:
            self.refuse(f"waiting for {what} is not permitted during a capture")

    def compute(self, operator, args, kwargs):
        result = operator(*args, **kwargs)
        if self.rounding and operator.overloadpacket in PRODUCTS:
            for each in tensors_among(result):
                each.mul_(1 + self.rounding * torch.randn(each.shape, generator=self.errors))
        return result

    @contextmanager
    def drawing(self):
        """Lends the GPU's default generator to an operator that really runs on the CPU."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())

    @contextmanager
    def capturing(self, graph, **options):
        self.captures += 1
        self.thread.capture = graph.calls
        try:
            yield
        finally:
            self.thread.capture = None

    @contextmanager
    def in_this_thread(self):
        with _PythonSide(self), _KernelSide(self):
            yield

    def through(self, func, args, kwargs):
        """A stored tensor's own handler loads it to the GPU, so that has to be watched too."""
        kind = Paged if any(isinstance(each, Paged) for each in tensors_among(*args)) else Stored
        with torch._C._EnableTorchFunction(), self.in_this_thread():
            return kind.__torch_dispatch__(func, (), args, kwargs)

    def as_torch_cuda(self):
        stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=self.wait)
        facts = SimpleNamespace(uuid="0", is_integrated=False, major=9, total_memory=self.free)
        return {
            # Told that there is one, torch itself would look for its driver.
            "is_available": lambda: not sys._getframe(1).f_globals["__name__"].startswith("torch"),
            "is_bf16_supported": lambda **options: True,
            "device_count": lambda: 1,
            "get_device_name": lambda device=None: "a pretend GPU",
            "get_device_properties": lambda device=None: facts,
            "mem_get_info": lambda device=None: (self.free, self.free),
            "max_memory_reserved": lambda device=None: 0,
            "set_per_process_memory_fraction": lambda fraction, device=None: None,
            "default_generators": (self.generator,),
            "Stream": lambda: stream,
            "current_stream": lambda: stream,
            "stream": nullcontext,
            "CUDAGraph": lambda: Graph(self),
            "graph": self.capturing,
        }


class _PythonSide(TorchFunctionMode):
    """Answers where a tensor is, and takes requests for `cuda` before torch sees them."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, name, kwargs = self.gpu, getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", "")
            return PROPERTIES[asked] if asked in PROPERTIES and gpu.holds(args[0]) else func(*args)
        if name == "_parse_to" and any(map(gpu.holds, tensors_among(*args))):
            return CUDA, *func(*args, **kwargs)[1:]
        if name in ("__set__", "_parse_to", "device"):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self.move(func, *args, **kwargs)

        comes_from_gpu = on_gpu = any(map(gpu.holds, tensors_among(*args, *kwargs.values())))
        if kwargs.get("device") is not None and (on_gpu := is_cuda(kwargs["device"])):
            kwargs["device"] = "cpu"
        if comes_from_gpu and name in ("numpy", "__array__"):
            gpu.refuse("a tensor on the GPU cannot be read by numpy")
        if comes_from_gpu and name == "tolist":
            gpu.wait("tolist")
        if comes_from_gpu and name == "__deepcopy__":
            return args[0].detach().clone()
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_cuda", False) != on_gpu:
            gpu.refuse(f"{name} was given a generator of another device")
        if func in FROM_VALUES and on_gpu:
            with torch._C._DisableTorchDispatch():
                values = func(*args, **kwargs)
            return self.move(Tensor.cuda, values)
        if name.endswith("_like") and on_gpu != comes_from_gpu:
            with torch._C._DisableTorchDispatch():
                blank = func(*args, **kwargs)
            return gpu.place(blank) if on_gpu else blank

        before, gpu.thread.makes_on_gpu = gpu.thread.makes_on_gpu, on_gpu
        try:
            return func(*args, **kwargs)
        finally:
            gpu.thread.makes_on_gpu = before

    def move(self, func, tensor, *args, copy=False, **kwargs):
        device, dtype, layout = torch.device(func.__name__.replace("to", "cpu")), None, None
        if func is Tensor.to:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            device = CUDA if any(map(self.gpu.holds, tensors_among(*args))) else device
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if device is not None and device.type == "meta":
            return tensor.to(device, **options)
        if device is None or is_cuda(device) == self.gpu.holds(tensor):
            return tensor.to(copy=copy, **options)
        self.gpu.wait("a copy between host and GPU")
        if isinstance(tensor, Paged):
            return self.gpu.through(aten._to_copy.default, (tensor,), {"device": device})
        with torch._C._DisableTorchDispatch():
            moved = tensor.to(copy=True, **options)
        return self.gpu.place(moved) if is_cuda(device) else moved


class _KernelSide(TorchDispatchMode):
    """Sees each operator, those of the backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(each, Stored) for each in tensors_among(*args)):
            # Here a device is the true one. `move` has taken any request for the other side.
            named = {key: value for key, value in (kwargs or {}).items() if key != "device"}
            return self.gpu.through(func, args, named)
        with torch._C.DisableTorchFunction():
            gpu, kwargs = self.gpu, kwargs or {}
            if func.is_view or not self.runs_on_gpu(func, args, kwargs):
                return func(*args, **kwargs)
            draws = torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator")
            with gpu.drawing() if draws else nullcontext():
                result = gpu.compute(func, args, kwargs)
            made = [gpu.place(each) for each in tensors_among(result)]
            if gpu.thread.capture is not None:
                gpu.thread.capture.append((func, args, kwargs, made))
            return result

    def runs_on_gpu(self, func, args, kwargs):
        """Raises where CUDA would."""
        gpu, given = self.gpu, tensors_among(*args, *kwargs.values())
        on_host = [each for each in given if not gpu.holds(each)]
        if len(on_host) == len(given):
            return gpu.thread.makes_on_gpu and not given
        if func is aten.copy_.default and on_host:
            gpu.wait("a copy between host and GPU")
            return gpu.holds(args[0])
        if func.overloadpacket in INDEXERS and gpu.holds(args[0]):
            indices = tensors_among(args[1])
            if any(each.dtype == torch.bool or not gpu.holds(each) for each in indices):
                gpu.wait("indices")
            on_host = [each for each in on_host if not any(each is index for index in indices)]
        elif READS_VALUES.intersection(func.tags):
            gpu.wait(str(func))
        # A lone number may come from the host, but nothing may be written there.
        writes_to_host = func._schema.is_mutable and not gpu.holds(given[0])
        if writes_to_host or any(each.ndim for each in on_host):
            gpu.refuse(f"{func} was given tensors on two devices")
        return True


@contextmanager
def pretend_gpu():
    gpu, start = PretendGpu(), threading.Thread.start

    def start_on_gpu(thread):  # Each thread has torch's modes to itself.
        thread.run = gpu.in_this_thread()(thread.run)
        start(thread)

    def grouped(*arguments, real=torch._C._group_tensors_by_device_and_dtype):
        """torch groups in C++, which sees the true device."""
        groups = real(*arguments).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

    def wrapper(*arguments, device, real=Tensor._make_wrapper_subclass, **options):
        made = real(*arguments, device="cpu", **options)
        return gpu.place(made) if is_cuda(device) else made

    def backward(*arguments, real=torch.autograd._engine_run_backward, **options):
        """A backward pass that is written in Python asks where tensors are, too."""
        with _PythonSide(gpu):
            return real(*arguments, **options)

    with ExitStack() as stack:
        for change in (
            patch.object(torch.autograd, "_engine_run_backward", backward),
            patch.object(Tensor, "_make_wrapper_subclass", wrapper),
            patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
            patch.multiple(torch.cuda, **gpu.as_torch_cuda()),
            patch.multiple(torch, Generator=Generator, autocast=Autocast),
            patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True),
            torch.backends.cudnn.flags(enabled=True),
            patch.object(threading.Thread, "start", start_on_gpu),
            # What a process keeps between runs belongs to one GPU.
            patch.object(workers, "_resting", []),
            patch.object(node_train, "LAYER_CACHE", type(node_train.LAYER_CACHE)()),
            patch.object(GraphEngine, "capture_error", ""),
            patch.dict(runtime._on_gpu, clear=True),
            gpu.in_this_thread(),
        ):
            stack.enter_context(change)
        yield gpu
