"""Each private name of PyTorch that the adapter uses still exists, and means what it did."""

import ast
import contextlib
import copy
import inspect
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradvitals as gv
from gradvitals.adapters.torch import _compat

ADAPTER = Path(_compat.__file__).parent
STANDARD_LIBRARY = {"_asdict", "_fields", "_getframe", "_make", "_replace"}


def test_tensors():
    assert _compat.openmp_runtime() or sys.platform != "linux"
    x = torch.tensor([3.0, 4.0])
    before = _compat.version(x)
    _compat.foreach_mul_([x], torch.tensor(2.0))
    assert _compat.version(x) > before
    assert _compat.view_base(x[:1]) is x and _compat.view_base(x) is None
    (norm,) = _compat.foreach_norm([x], 2, torch.float64)
    assert (norm.item(), norm.dtype) == (10, torch.float64)


def test_loaders():
    owner, name = _compat.index_source()
    batches = iter(torch.utils.data.DataLoader(range(6), 2))
    assert isinstance(batches, owner) and next(batches).tolist() == [0, 1]
    sampler, given = _compat.loader_position(batches)
    assert (given, getattr(batches, name)(), next(sampler)) == (1, [2, 3], [4, 5])
    assert _compat.loader_dataset(batches) == range(6)
    owner, name = _compat.example_source()
    assert getattr(owner([5, 6, 7], True, sum, False), name)([0, 2]) == 12


def test_the_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []

    def hook(_):
        _compat.autograd_engine()[2](lambda: seen.append(x.grad.item()))
        seen.append(_compat.in_backward())

    x.register_hook(hook)
    (2 * x).backward()
    assert seen == [True, 2] and _compat.graph_task_id() == -1


def test_graph_nodes():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert _compat.in_custom_function()
            ctx.save_for_backward(x)
            return x + 1

    x = torch.ones(1, requires_grad=True)
    with _compat.routing_custom_functions(lambda apply, cls, x: (cls, apply(x))):
        assert Custom.apply(x) == (Custom, 2)
    custom, sine = Custom.apply(x), x.sin()
    assert _compat.custom_function(custom.grad_fn) is Custom and not _compat.in_custom_function()
    assert _compat.saved_tensors(custom.grad_fn) == {"0": x}
    assert _compat.saved_tensors(sine.grad_fn) == {"self": x}
    assert _compat.shows_saved_tensor_hooks()
    assert _compat.saved_argument(x.pow(3).grad_fn, "exponent") == 3
    assert _compat.saved_tensors(checkpoint(torch.sin, x, use_reentrant=False).grad_fn) is None


def test_the_loss_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert _compat.loss_scale(scaler) is None
    scaler.scale(torch.ones(()))
    assert _compat.loss_scale(scaler) == 8


def test_transforms():
    seen, x = [], torch.ones(2, requires_grad=True)

    def look(x):
        wrapped, batched = _compat.is_functorch_wrapped(x), _compat.is_batched_gradient(x)
        seen.append((_compat.in_functorch_transform(), wrapped, batched))
        return x

    torch.vmap(look)(look(x))
    y = x * 2
    y.register_hook(look)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(False, False, False), (True, True, False), (False, False, True)]


def test_modes():
    with torch.device("meta"):
        assert isinstance(_compat.function_modes()[-1], torch.overrides.TorchFunctionMode)
        with _compat.disable_torch_function():
            assert torch.ones(1).is_cpu


def test_leaving_modes():
    first, second, x = TorchFunctionMode(), TorchFunctionMode(), torch.ones(1, requires_grad=True)
    with torch.device("cpu"), second:
        _compat.add_function_mode(first)
        assert _compat.function_modes()[-1] is second
    assert _compat.function_modes() == [first]
    with second:
        _compat.remove_function_mode(first)
        assert _compat.function_modes()[-1] is second
    assert _compat.function_modes() == []

    def function(x):
        with _compat.outside_selective_checkpoint():
            x.detach().cos()
        return x.sin()

    def policy(context, operation, *args, **kwargs):
        seen.append(operation)
        return False

    seen, contexts = [], lambda: create_selective_checkpoint_contexts(policy)
    checkpoint(function, x, use_reentrant=False, context_fn=contexts)
    assert seen == [torch.ops.aten.sin.default]


def test_the_compiler():
    module = nn.ReLU()
    compiled = torch.compile(module, backend="eager")
    assert _compat.compiler_is_loaded() and _compat.compiled_original(compiled) is module
    assert dict(compiled.named_children()).keys() < _compat.WRAPPED_MODULE_NAMES
    assert _compat.is_compiled(compiled) and not _compat.is_compiled(module)
    module.compile(backend="eager")
    assert _compat.is_compiled(module)


def test_what_tracing_a_step_needs(monkeypatch):
    torch.compiler.reset()
    backends, roots, x = [], [], torch.ones(1, requires_grad=True)
    call, run = getattr(*_compat.backend_call()), getattr(*_compat.engine_call())

    def compile_eagerly(output, graph, *args):
        backends.append(_compat.backend_of(output))
        return call(output, graph, *args) if len(backends) == 1 else graph.forward

    monkeypatch.setattr(*_compat.backend_call(), compile_eagerly)
    monkeypatch.setattr(*_compat.engine_call(), lambda *a, **k: roots.extend(a[0]) or run(*a, **k))
    with _compat.around_compiled_calls(lambda: roots.append("in") or (lambda: roots.append("out"))):
        y = torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
    assert (roots[0], roots[-1]) == ("in", "out")
    assert _compat.is_compiled_node(y.grad_fn) and not _compat.is_compiled_node(x.sin().grad_fn)
    y.backward()
    assert roots[-1] is y
    torch.compile(lambda x: x.cos(), mode="reduce-overhead")(x)
    assert callable(backends[0]) and backends[1] is None


def test_what_seeing_compiled_code_needs(monkeypatch):
    torch.compiler.reset()
    assert not _compat.is_compiled_function(torch.compiler.disable(torch.sin))
    module, codes, seen = nn.Linear(1, 1), [], []
    assert not _compat.is_compiled(module) and not _compat.runs_compiled(module)
    module.compile(backend="eager")
    assert _compat.is_compiled(module) and _compat.runs_compiled(module)
    owner, name = _compat.backend_call()
    call, active = getattr(owner, name), _compat.active_compiler()
    monkeypatch.setattr(
        owner, name, lambda *args: codes.append(_compat.compiled_code(args[0])) or call(*args)
    )

    def plain(x):
        seen.append(active() is not None)
        return compiled(x.cos())

    def compiled(x):
        return x.sin()

    _compat.never_compile(plain, with_callees=False)
    for function in (plain, torch.compile(plain, backend="eager"), _compat.eager(plain)):
        function(torch.ones(1))
    assert codes == [compiled.__code__] and seen == [False, True, False]
    torch.fx.symbolic_trace(lambda x: seen.append(_compat.is_tracing()))
    assert seen[-1] and not _compat.is_tracing()

    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    torch.library.custom_op("compat::double", double, mutates_args=())
    assert _compat.implementation(torch.ops.compat.double.default) is double
    assert _compat.DispatchMode is not object
    aten, x = torch.ops.aten, torch.ones(2)
    assert [_compat.written_arguments(f) for f in (aten.sin_.default, aten.sin.out)] == [
        [0],
        ["out"],
    ]
    assert _compat.memory_id(x) == _compat.memory_id(x.data[1:]) != _compat.memory_id(x + 1)


def test_modules():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert _compat.own_parameters(norm) == dict(norm.named_parameters())
    assert _compat.own_buffers(norm) == dict(norm.named_buffers())
    assert _compat.non_persistent_buffers(norm) == {"cache"}
    assert _compat.is_batch_or_instance_norm(norm) and _compat.is_convolution(nn.Conv1d(1, 1, 1))
    assert _compat.call_identity(copy.copy(norm)) is _compat.call_identity(norm)
    assert _compat.call_identity(copy.deepcopy(norm)) is not _compat.call_identity(norm)
    setattr(norm, _compat.CALL_OVERRIDE, lambda x: sys._getframe(1).f_code)
    assert norm(None) is _compat.module_call_code()
    assert _compat.plain_call(norm)(torch.ones(3, 2)).shape == (3, 2)
    _compat.set_own_parameters(norm, {})
    assert not list(norm.parameters())


@pytest.fixture
def mesh():
    """Two ranks, of which the other is imaginary."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield dist.device_mesh.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_process_groups_and_ddp(mesh):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    assert isinstance(_compat.default_store(), dist.Store)
    assert {_compat.collective_device(torch.device(d)).type for d in ("cpu", "meta")} == {"cpu"}
    assert type(_compat.wait_for_collective(AsyncCollectiveTensor(torch.ones(1)))) is torch.Tensor
    ddp, active = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), init_sync=False), []
    ddp.module.register_forward_hook(lambda *_: active.append(_compat.active_ddp_module()))
    ddp(torch.ones(2))
    assert active == [ddp] and not _compat.ddp_join_enabled(ddp)


def test_collectives_as_the_dispatcher_shows_them(mesh):
    from torch.distributed._functional_collectives import all_reduce

    seen = []

    class Answering(_compat.DispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            library, name, given = _compat.operator_call(function, args, kwargs or {})
            if library == "c10d":
                group = _compat.process_group(given["process_group"])
                seen.append((name, group.size(), _compat.reduction_name(given["reduce_op"])))
                return _compat.completed(function, args)
            with self if library == _compat.FUNCTIONAL_COLLECTIVES else contextlib.nullcontext():
                if library == _compat.FUNCTIONAL_COLLECTIVES:
                    return _compat.decomposed(function, args, kwargs or {})
                return function(*args, **kwargs or {})

    with Answering():
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
        _compat.wait_for_collective(all_reduce(torch.ones(1), "sum", mesh))
    assert seen == [("allreduce_", 2, "MAX"), ("allreduce_", 2, "SUM")]


def test_fsdp(mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model = fully_shard(nn.Linear(2, 4, bias=False), mesh=mesh)
    shard = model.weight
    assert _compat.local_tensor(shard).shape == (2, 2) and _compat.fsdp_meshes(model) == [mesh]
    model.unshard()
    ((whole, own),) = _compat.fsdp_gathered_parameters(model)
    assert whole is model.weight and own is shard and not _compat.fsdp_offloaded(model)
    flat = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert _compat.is_fsdp1_wrapper(flat) and _compat.is_fsdp1_parameter(next(flat.parameters()))
    assert dict(flat.named_children()).keys() < _compat.WRAPPED_MODULE_NAMES
    unit = _compat.fsdp1_unit(flat)
    buffer, members, tied = _compat.fsdp1_members(unit)
    assert [x[1:] for x in members] == [
        ("weight", (2, 2), None, 0, range(3)),
        ("bias", (2,), None, 0, range(0)),
    ]
    assert _compat.fsdp1_group(unit).size() == 2 and len(_compat.fsdp1_shard(buffer)) == 3
    assert _compat.fsdp1_gradient(unit) == (None, True) and not tied


def test_every_function_is_checked_above():
    source = inspect.getsource(sys.modules[__name__])
    names = [name for name, _ in inspect.getmembers(_compat, inspect.isfunction) if name[0] != "_"]
    assert [name for name in names if f"_compat.{name}(" not in source] == []


def test_a_missing_name_stops_only_its_feature(monkeypatch):
    monkeypatch.delattr(torch.overrides, "_get_current_function_mode_stack")
    with pytest.raises(RuntimeError, match="routers and logits does not work with torch") as caught:
        _compat.function_modes()
    assert torch.__version__ in str(caught.value)
    assert gv.global_norm([torch.tensor([3.0, 4.0])]) == 5


def private_names(path):
    """The private names that a file imports, or reads from anything but its own classes."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    own = {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    found = [n.attr for n in nodes if isinstance(n, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and "gradvitals" not in ast.unparse(node):
            found += ast.unparse(node).replace(".", " ").replace(",", " ").split()
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            found += [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
    private = {name for name in found if name.startswith("_") and not name.endswith("__")}
    return private - own - STANDARD_LIBRARY


def test_no_other_file_uses_a_private_name():
    paths = [p for p in ADAPTER.rglob("*.py") if p.name != "_compat.py"]
    assert "_version" in private_names(ADAPTER / "_compat.py")
    assert {str(p): names for p in paths if (names := private_names(p))} == {}


def test_the_watchers_hooks():
    layer, seen = nn.Sequential(nn.Linear(1, 1)), []
    assert list(_compat.own_modules(layer).values()) == [layer[0]]
    y, (task, node, queue) = layer(torch.ones(1)), _compat.autograd_engine()
    y.register_hook(lambda _: seen.extend([node(), task(), queue(lambda: seen.append("end"))]))
    y.backward()
    assert seen[0] is y.grad_fn and seen[1] >= 0 and seen[-1] == "end" and node() is None
    before = _compat.versions([y])
    y.add_(1)
    assert _compat.versions([y]) != before
