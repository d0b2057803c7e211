"""Every use of PyTorch's private names, so that a new release is met in this one file.

Names are looked up when a function is called, never on import. If one is gone, the function raises
`UnsupportedTorchError`, and only the feature that needs it stops.

To add one, write a small function under `@_needed_for`, and a check in tests/torch/test_compat.py.
"""

import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.fx
import torch.utils.checkpoint
from torch import Tensor, nn

from gradvitals.adapters import patching

P = ParamSpec("P")
R = TypeVar("R")

COMPILED_ORIGINAL = "_orig_mod"
CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that `module(...)` calls when it is set, as `module.compile()` does."""
WRAPPED_MODULE_NAMES = frozenset(
    {COMPILED_ORIGINAL, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
"""The attributes under which `torch.compile`, checkpoint wrappers and FSDP1 hold a module."""


class UnsupportedTorchError(RuntimeError):
    """The installed PyTorch lacks a private name that a feature needs."""


def _needed_for(feature: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise UnsupportedTorchError(
                    f"{feature} does not work with torch {torch.__version__}, which lacks a "
                    f"private name that it needs ({error}): upgrade gradvitals, or install "
                    "another version of torch"
                ) from error

        return call

    return decorate


# Tensors


@_needed_for("detecting in-place changes of a tensor")
def version(x: Tensor) -> int:
    """A counter that every in-place operation on the tensor increases."""
    return x._version


@_needed_for("following views of a tensor")
def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of, or None."""
    return x._base


@_needed_for("the fused gradient norm")
def foreach_norm(
    tensors: Sequence[Tensor], order: float = 2.0, dtype: torch.dtype | None = None
) -> Sequence[Tensor]:
    """The norm of each tensor, accumulated in `dtype`."""
    return torch._foreach_norm(list(tensors), order, dtype=dtype)


@_needed_for("in-place gradient clipping")
def foreach_mul_(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    torch._foreach_mul_(list(tensors), factor)


@functools.cache
def openmp_runtime() -> ctypes.CDLL | None:
    """The OpenMP library that torch computes with, if it has the GNU interface, as on Linux."""
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel_start") else None


# Autograd


@_needed_for("following the backward pass")
def graph_task_id() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return graph_task_id() != -1


def custom_function(node: Any) -> type | None:
    """The `torch.autograd.Function` that made a graph node, or None for a built-in operation."""
    return getattr(node, "_forward_cls", None)


@_needed_for("replaying a custom autograd function")
def routing_custom_functions(wrapper: Any) -> contextlib.AbstractContextManager[Any]:
    """Route `cls.apply(*args)` to `wrapper(apply, cls, *args)`.

    From torch 2.14 on, that misses a call through a name that was bound before.
    """
    owner: Any = torch.autograd.Function
    if isinstance(vars(owner)["apply"], classmethod):
        owner = torch.autograd.function._SingleLevelFunction
    original, undo = vars(torch._C._FunctionBase)["apply"], contextlib.ExitStack()

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(None, cls), cls, *args, **kwargs)

    for function in (apply, wrapper):
        never_compile(function, with_callees=False)
    owner.apply = classmethod(apply)
    undo.callback(setattr, owner, "apply", original)
    return undo


def is_compiled_node(node: Any) -> bool:
    """Whether a graph node runs the backward pass of a compiled graph."""
    return hasattr(custom_function(node), "_aot_id")


@_needed_for("tracing a step")
def engine_call() -> tuple[Any, str]:
    """The module and the name of the function by which each backward pass enters the engine."""
    return torch.autograd, torch.autograd._engine_run_backward.__name__  # type: ignore[attr-defined]


def shows_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors` can tell beforehand that reading would call a hook. Not in 2.9."""
    return hasattr(getattr(torch._C._autograd, "SavedTensor", None), "unpack_hook")


@_needed_for("the guard")
def saved_tensors(node: Any) -> dict[str, Any] | None:
    """What a graph node saved for backward, by name.

    None if saved-tensor hooks hold it, since a checkpoint lets that be unpacked only once.
    """
    names = [n.removeprefix("_raw_saved_") for n in dir(node) if n.startswith("_raw_saved_")]
    for name in names:
        raw = getattr(node, f"_raw_saved_{name}")
        if any(getattr(x, "unpack_hook", None) for x in (raw if isinstance(raw, tuple) else [raw])):
            return None
    try:
        if hasattr(node, "saved_tensors"):
            return {str(i): x for i, x in enumerate(node.saved_tensors)}
        return {name: getattr(node, f"_saved_{name}") for name in names}
    except RuntimeError:  # Freed, or already unpacked.
        return None


def saved_argument(node: Any, name: str) -> Any:
    """A tensor or a number that a built-in graph node saved, or None."""
    return getattr(node, f"_saved_{name}", None)


@_needed_for("reading the loss scale")
def loss_scale(scaler: Any) -> Tensor | None:
    """A `GradScaler`'s scale, without waiting for the device. None before its first use."""
    scale: Tensor | None = scaler._scale
    return scale


# Function transforms, modes and the compiler


@_needed_for("recording activations")
def is_functorch_wrapped(x: Tensor) -> bool:
    """Whether `x` belongs to a `torch.func` transform, such as `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


@_needed_for("checking gradients for NaN")
def is_batched_gradient(x: Tensor) -> bool:
    """Whether `x` is a gradient under `is_grads_batched=True`, whose values cannot be read."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


@_needed_for("measuring tensors")
def in_functorch_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@_needed_for("the guard")
def disable_torch_function() -> Any:
    """A context in which no `TorchFunctionMode` or tensor subclass sees the operations."""
    return torch._C.DisableTorchFunction()


@_needed_for("recording attention, routers and logits")
def function_modes() -> list[Any]:
    """This thread's stack of `TorchFunctionMode`s, from the lowest."""
    return list(torch.overrides._get_current_function_mode_stack())


@_needed_for("recording attention, routers and logits")
def add_function_mode(mode: Any) -> None:
    """Put a `TorchFunctionMode` under the others, so that no `with` block takes it for its own.

    Only the mode of `set_default_device` insists on being lower.
    """
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    modes = [torch.overrides._pop_mode() for _ in function_modes()]
    device = [each for each in modes if each is default]
    for each in (*device[::-1], mode, *(x for x in modes[::-1] if x not in device)):
        torch.overrides._push_mode(each)


@_needed_for("recording attention, routers and logits")
def in_custom_function() -> bool:
    """Whether the `forward` of a custom autograd function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@_needed_for("recording attention, routers and logits")
def remove_function_mode(mode: Any) -> None:
    """Take a `TorchFunctionMode` off this thread's stack, wherever in it that is."""
    if mode in (modes := function_modes()):
        for _ in modes:
            torch.overrides._pop_mode()
        for each in modes:
            if each is not mode:
                torch.overrides._push_mode(each)


@_needed_for("recording activations")
def outside_selective_checkpoint() -> Any:
    """A context whose operations selective checkpointing does not count.

    It matches the operations of the forward pass with those of the recomputation by their number.
    """
    dispatch, checkpoint = torch.utils._python_dispatch, torch.utils.checkpoint
    counting = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    if isinstance(dispatch._get_current_dispatch_mode(), counting):
        return dispatch._pop_mode_temporarily()
    return contextlib.nullcontext()


def compiler_is_loaded() -> bool:
    """Whether anything has imported the machinery of `torch.compile`."""
    return "torch._dynamo" in sys.modules


BACKEND_CALLER, COMPILER = "torch._dynamo.output_graph", "torch._dynamo.eval_frame"


@_needed_for("recording the activations of compiled models")
def backend_call() -> tuple[type, str]:
    """The class and the name of the method that hands a graph to the compiler's backend."""
    owner = sys.modules[BACKEND_CALLER].OutputGraph
    return owner, owner.call_user_compiler.__name__


@_needed_for("recording the activations of compiled models")
def compiled_code(output: Any) -> types.CodeType | None:
    """The function that such an object compiles, or None if its graph is to be exported."""
    exported = output.export or getattr(output, "package", None) is not None
    return None if exported else output.root_tx.f_code


@_needed_for("tracing compiled code")
def around_compiled_calls(enter: Callable[[], Callable[[], object]]) -> Any:
    """What is compiled in this context calls `enter` before each call, and its result after it."""
    frames = sys.modules[COMPILER].OptimizeContext

    def init(original: Any, context: Any, /, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        context.enter_exit_hooks.append(enter)

    return patching.patched(frames, "__init__", init)


def backend_of(output: Any) -> Any:
    """The backend of such an object. None if it replays CUDA graphs, which share their memory."""
    backend = getattr(output, "compiler_fn", None)
    options = getattr(backend, "config", {})
    replays = isinstance(options, dict) and options.get("triton.cudagraphs")
    return None if replays or getattr(backend, "__name__", "") == "cudagraphs" else backend


@_needed_for("recording the activations of compiled models")
def implementation(function: Any) -> Any:
    """The Python function behind a custom operator. Any other function is its own."""
    if not isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return function
    packet: Any = getattr(function, "overloadpacket", function)
    name = packet._qualified_op_name
    return getattr(torch._library.custom_ops.OPDEFS.get(name), "_init_fn", function)


@_needed_for("following a model's calls")
def never_compile(function: Any, *, with_callees: bool) -> None:
    """Have the compiler run a function as plain Python. This does not import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


@_needed_for("following a model's calls")
def active_compiler() -> Callable[[], Any]:
    """A native function that gives None unless the compiler takes over new Python frames."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback


@_needed_for("watching")
def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, which imports the compiler only when the function is called."""
    return torch._compile._disable_dynamo(function)


@_needed_for("following a model's calls")
def is_tracing() -> bool:
    """Whether a tracer, such as `torch.jit.trace` or `torch.export`, is calling the model."""
    fx = torch.fx._symbolic_trace
    in_fx = getattr(fx, "is_fx_symbolic_tracing", None) or fx.is_fx_tracing
    return bool(in_fx() or torch._C._get_tracing_state() or torch.compiler.is_compiling())


def is_compiled_function(function: Any) -> bool:
    """Whether it came from `torch.compile`, and not from `torch.compiler.disable`."""
    wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return wrapped and not getattr(function, "_torchdynamo_disable", False)


DispatchMode: Any = getattr(
    sys.modules.get("torch.utils._python_dispatch"), "TorchDispatchMode", object
)
"""The base of contexts that see each of torch's kernels before it runs."""


@functools.cache
@_needed_for("recording the activations of compiled models")
def written_arguments(operator: Any) -> list[int | str]:
    """The positions and keywords of the arguments that a kernel changes in place."""
    arguments = operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else ()
    written = ((i, x) for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write)
    return [x.name if x.kwarg_only else i for i, x in written]


@_needed_for("recording the activations of compiled models")
def memory_id(x: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return x.untyped_storage()._cdata if x.layout is torch.strided else x._cdata


# Loaders


@_needed_for("naming the examples behind a spike")
def index_source() -> tuple[type, str]:
    """The method by which each iterator of a `DataLoader` asks its sampler for a batch."""
    owner = torch.utils.data.dataloader._BaseDataLoaderIter
    return owner, owner._next_index.__name__


@_needed_for("naming the examples behind a spike")
def loader_position(iterator: Any) -> tuple[Any, int]:
    """Such an iterator's pass over its sampler, and how many batches it has given in that."""
    return iterator._sampler_iter, iterator._num_yielded


@_needed_for("noticing that a sampler draws few examples")
def loader_dataset(iterator: Any) -> Any:
    return iterator._dataset


@_needed_for("noticing that a dataset changes its examples")
def example_source() -> tuple[type, str]:
    """The method by which a loader reads a batch's indices from the `dataset` of its fetcher."""
    owner = torch.utils.data._utils.fetch._MapDatasetFetcher
    return owner, owner.fetch.__name__


# Modules


@_needed_for("reading a module's state")
def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. A value may be None."""
    return module._parameters


def set_own_parameters(module: nn.Module, parameters: Any) -> None:
    vars(module)["_parameters"] = parameters


@_needed_for("reading a module's state")
def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of buffers. A value may be None."""
    return module._buffers


@_needed_for("reading a module's state")
def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


@_needed_for("following a model's calls")
def call_identity(module: nn.Module) -> Any:
    """An object that a module shares with its shallow copies and with `torch.compile(module)`."""
    while COMPILED_ORIGINAL in module._modules:
        module = module._modules[COMPILED_ORIGINAL]  # type: ignore[assignment]
    return module._forward_hooks


@_needed_for("following a model's calls")
def module_call_code() -> types.CodeType:
    """The code of `module(...)`, which calls `CALL_OVERRIDE` if it is set, or else `plain_call`."""
    return nn.Module._wrapped_call_impl.__code__


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


@_needed_for("naming a model's parts")
def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside the result of `torch.compile(module)`, or None for any other module."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


@_needed_for("recording activations")
def is_compiled(module: nn.Module) -> bool:
    """Whether the module or its `forward` came from `torch.compile`, or it is compiled in place."""
    functions = module._compiled_call_impl, module.forward
    return compiled_original(module) is not None or any(map(is_compiled_function, functions))


@_needed_for("recording activations")
def runs_compiled(module: nn.Module) -> bool:
    """Whether calling the module now enters the compiler."""
    if not (compiler_is_loaded() and is_compiled(module)):
        return False
    return torch._dynamo.eval_frame._stance.stance != "force_eager"


@_needed_for("recognising layer types")
def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


@_needed_for("recognising layer types")
def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


# Distributed training


@_needed_for("measuring DTensors")
def local_tensor(dtensor: Any) -> Tensor:
    """This rank's shard. Unlike `to_local`, it adds nothing to the autograd graph."""
    shard: Tensor = dtensor._local_tensor
    return shard


FUNCTIONAL_COLLECTIVES = "_c10d_functional"
"""The library of operators whose kernels call those of `c10d`."""
OTHER_COLLECTIVES = ("symm_mem", "_dtensor")


@_needed_for("the checks")
def operator_call(operator: Any, args: Any, kwargs: Any) -> tuple[str, str, dict[str, Any]]:
    """The library and the name of what a `DispatchMode` was given, and its arguments by name."""
    if not isinstance(operator, torch._ops.OpOverload):
        return "", "", {}
    names = (x.name for x in operator._schema.arguments)
    return operator.namespace, operator._opname, dict(zip(names, args, strict=False)) | kwargs


@_needed_for("checking a model that communicates")
def decomposed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator's kernel, so that a `DispatchMode` sees the operators that this calls."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@_needed_for("checking a model that communicates")
def process_group(argument: Any) -> Any:
    """The group that a `c10d` operator was given, or None."""
    return None if argument is None else torch._C._distributed_c10d.ProcessGroup.unbox(argument)


@_needed_for("checking a model that communicates")
def reduction_name(argument: Any) -> str:
    """The name of the `ReduceOp` that a `c10d` operator was given, such as "SUM", if it tells."""
    kinds = torch._C._distributed_c10d.ReduceOp.RedOpType
    return str(kinds(argument.op()).name) if hasattr(argument, "op") else ""


@_needed_for("checking a model that communicates")
def completed(operator: Any, args: Any) -> Any:
    """What a `c10d` operator returns, with work that is done."""
    future: Any = torch.futures.Future()
    future.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
    return (None, work.boxed(), (args[0], work.boxed()))[len(operator._schema.returns)]


def wait_for_collective(x: Any) -> Any:
    """The result of an `AsyncCollectiveTensor`. Anything else is returned as it is."""
    return x.trigger_wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


@_needed_for("watching a distributed run")
def default_store() -> Any:
    """The key-value store through which the ranks of the default group met."""
    return torch.distributed.distributed_c10d._get_default_store()


@_needed_for("watching a distributed run")
def collective_device(preferred: torch.device) -> torch.device:
    """`preferred` if the default process group serves it, or else a device that it does serve."""
    c10d = torch.distributed.distributed_c10d
    served = {device.type for device in c10d._get_default_group()._device_types}
    return preferred if preferred.type in served else torch.device(c10d._get_object_coll_device())


@_needed_for("watching a DDP model")
def active_ddp_module() -> Any:
    """The `DistributedDataParallel` whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


@_needed_for("watching a DDP model")
def ddp_join_enabled(ddp: Any) -> bool:
    """Whether the wrapper has entered `join()`, which lets ranks have uneven inputs."""
    return bool(ddp._join_config.enable)


def _fsdp_params(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [state._fsdp_param_group] if groups is None else groups
    return [each for group in groups if group is not None for each in group.fsdp_params]


@_needed_for("watching an FSDP2 model")
def fsdp_gathered_parameters(module: Any) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """The unsharded parameters that an `FSDPModule` has made so far, each with its shard."""
    return [
        (each._unsharded_param, each.sharded_param)
        for each in _fsdp_params(module)
        if hasattr(each, "_unsharded_param")
    ]


@_needed_for("watching an FSDP2 model")
def fsdp_offloaded(module: Any) -> list[nn.Parameter]:
    """The shards that an `FSDPModule` keeps on the host."""
    return [each.sharded_param for each in _fsdp_params(module) if each.offload_to_cpu]


@_needed_for("watching an FSDP2 model")
def fsdp_meshes(module: Any) -> list[Any]:
    """The data-parallel mesh of each parameter of an `FSDPModule`."""
    return [each.mesh_info.mesh for each in _fsdp_params(module)]


def is_fsdp1_parameter(p: Tensor) -> bool:
    """Whether `FullyShardedDataParallel` has flattened the parameter, or made it from others."""
    return hasattr(p, "_fsdp_flattened") or getattr(p, "_is_flat_param", False)


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


@_needed_for("watching an FSDP1 model")
def fsdp1_unit(module: Any) -> Any:
    """What manages the flat parameter of a wrapper. None if it has none, or is no wrapper."""
    return module._handle if is_fsdp1_wrapper(module) else None


@_needed_for("watching an FSDP1 model")
def fsdp1_group(unit: Any) -> Any:
    """The process group over which a unit is sharded, or None if it is not."""
    return unit.process_group if unit.uses_sharded_strategy else None


@_needed_for("watching an FSDP1 model")
def fsdp1_members(unit: Any) -> tuple[Tensor, list[Any], list[Any]]:
    """A unit's flat parameter, its members, and the module and name of each tied use of one.

    A member is a module, a name, a shape, the original parameter or None, an offset in this
    rank's shard, and the positions in the member of the values that lie there.
    """
    flat, members = unit.flat_param, []
    if any(x is not None for x in flat._param_extensions):
        raise TypeError("watch cannot follow FSDP1 over tensor parallelism: use fully_shard")
    for i, (info, at) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        start, original = at.intra_param_start_idx or 0, flat._params and flat._params[i]
        place = at.offset_in_shard or 0, range(start, start + (at.numel_in_shard or 0))
        members.append((info.module, info.param_name, flat._shapes[i], original, *place))
    return flat, members, [(x.module, x.param_name) for x in flat._shared_param_infos]


def fsdp1_shard(flat: Tensor) -> Tensor:
    """This rank's values of a flat parameter, also while it is gathered."""
    return getattr(flat, "_local_shard", flat)


@_needed_for("watching an FSDP1 model")
def fsdp1_gradient(unit: Any) -> tuple[Tensor | None, bool]:
    """This rank's part of a unit's averaged gradient, and whether the unit is outside a pass."""
    flat = unit.flat_param
    grad = getattr(flat, "_saved_grad_shard", flat.grad)
    sharded = grad is not None and grad.shape == flat._sharded_size
    return grad if sharded else None, unit._training_state.name == "IDLE"


# The watcher's hooks


@_needed_for("following the backward pass")
def autograd_engine() -> tuple[Callable[[], int], Callable[[], Any], Callable[[Any], None]]:
    """`graph_task_id`, the running node or None, and what queues a call for the task's end.

    They are the engine's own functions, which cost the hooks of every step no Python call.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    return torch._C._current_graph_task_id, torch._C._current_autograd_node, queue


@_needed_for("detecting in-place changes of gradients")
def versions(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The `id` and the `version` of each tensor."""
    return [(id(x), x._version) for x in tensors]


@_needed_for("noticing changes of a model")
def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children. A value may be None."""
    return module._modules
