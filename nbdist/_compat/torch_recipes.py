"""Recipes for what torch compiles, scripts, registers or leaves out of a pickle."""

import copyreg
import importlib
import inspect
import io
import pkgutil
import sys
import weakref
from collections import OrderedDict
from typing import Any, cast

from .recipes import Recipe, closed_over, for_instances_of, in_place

_scripts: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def _torch() -> Any:
    return importlib.import_module("torch")


def _compile_options(context: Any) -> tuple[tuple[str, Any], ...]:
    """Recover the arguments of `torch.compile` from the wrappers that it has put around the backend."""
    backend = context.callback
    while not (hasattr(backend, "compiler_name") and hasattr(backend, "dynamic")):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or backend._torchdynamo_orig_callable
    options = {"fullgraph": bool(getattr(context, "fullgraph", False)), "dynamic": backend.dynamic}
    if hasattr(backend, "compiler_fn"):
        is_registered = backend.compiler_name in _torch().compiler.list_backends(())
        options["backend"] = backend.compiler_name if is_registered else backend.compiler_fn
        options |= backend.kwargs
    else:  # It is Inductor, the default.
        options["options"] = backend.config or None
    return tuple(options.items())


def _compile(inner: Any, options: tuple[tuple[str, Any], ...]) -> Any:
    return _torch().compile(inner, **dict(options))


def _uncompiled(inner: Any, recursive: bool) -> Any:
    return _torch().compiler.disable(inner, recursive)


@for_instances_of("builtins.function")
def _compiled_function(function: Any, homeward: bool) -> Recipe | None:
    own = vars(function)
    if own.get("_torchdynamo_wrapper_id") != id(function):  # `wraps` copies it to other wrappers
        return None
    if own.get("_torchdynamo_disable"):
        return _uncompiled, (own["_torchdynamo_orig_callable"], own.get("_torchdynamo_disable_recursive", True))
    return _compile, (own["_torchdynamo_orig_callable"], _compile_options(closed_over(function, "self")))


@for_instances_of("builtins.function")
def _hooked_step(function: Any, homeward: bool) -> Recipe | None:
    """torch wraps the `step` of each optimizer class. A copy of the wrapper would take along the process's hooks."""
    is_wrapper = function.__globals__.get("__name__") == "torch.optim.optimizer" and "hooked" in vars(function)
    if is_wrapper and function.__module__ == "__main__":
        return _hook_step, (function.__wrapped__,)
    return None


def _hook_step(step: Any) -> Any:
    wrapper = _torch().optim.Optimizer.profile_hook_step(step)
    wrapper.hooked = True
    return wrapper


@for_instances_of("torch._dynamo.eval_frame.OptimizedModule")
def _compiled_module(module: Any, homeward: bool) -> Recipe:
    return _compile, (module._orig_mod, _compile_options(module.dynamo_ctx))


@for_instances_of("torch.jit.ScriptFunction", "torch.jit.torch.jit.ScriptFunction", "torch.jit._script.ScriptModule")
def _scripted(script: Any, homeward: bool) -> Recipe:
    """Its tensors go beside it, so that they stay the ones that an optimizer holds."""
    if script not in _scripts:  # Each saving gives other bytes, which would look like a change.
        buffer = io.BytesIO()
        _torch().jit.save(script, buffer)
        _scripts[script] = buffer.getvalue()
    state: dict[str, Any] = {}
    if hasattr(script, "named_modules"):  # A scripted function has none.
        for path, module in script.named_modules():
            tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            state |= {f"{path}.{name}": tensor for name, tensor in tensors}
            state[f"{path}.training"] = getattr(module, "training", True)
    return in_place(_load_script, (_scripts[script],), state, _set_script)


def _load_script(saved: bytes) -> Any:
    script = _torch().jit.load(io.BytesIO(saved), "cpu")
    _scripts[script] = saved
    return script


def _set_script(script: Any, state: dict[str, Any]) -> None:
    modules = dict(script.named_modules())
    for key, item in state.items():
        path, _, name = key.rpartition(".")
        setattr(modules[path], name, item)


@for_instances_of("torch.nn.modules.module.Module")
def _module(module: Any, homeward: bool) -> Recipe | None:
    """For a module that is parametrized, compiled in place, or on its way home after Accelerate prepared it.

    torch refuses to pickle the first, and forgets the compilation of the second. The third would take along a
    `forward` that belongs to the rank.
    """
    own = vars(module)
    kind = type(module)
    parametrized = bool(own.get("_modules", {}).get("parametrizations")) and kind.__name__.startswith("Parametrized")
    compiled = own.get("_compiled_call_impl")
    prepared = homeward and ("_is_accelerate_prepared" in own or "_original_forward" in own)
    if not (parametrized or compiled or prepared):
        return None
    if parametrized:  # torch has put a class of its own making over the user's.
        kind = kind.__bases__[0]
    state = dict(cast(Any, kind).__getstate__(module))
    if prepared:
        state.pop("_is_accelerate_prepared", None)
        if "_original_forward" in state:
            del state["_original_forward"]
            state.pop("forward", None)
    state["_parametrized"] = tuple(module.parametrizations) if parametrized else ()
    state["_compiled_call_impl"] = compiled and _compile_options(closed_over(compiled, "self"))
    return in_place(object.__new__, (kind,), state, _set_module)


def _set_module(module: Any, state: dict[str, Any]) -> None:
    parametrize = importlib.import_module("torch.nn.utils.parametrize")
    if type(module).__name__.startswith("Parametrized"):
        module.__class__ = type(module).__bases__[0]
    vars(module).clear()
    names = state.pop("_parametrized")
    if names:
        parametrize._inject_new_class(module)
        for name in names:
            parametrize._inject_property(module, name)
    module.__setstate__(state | {"_compiled_call_impl": None})
    if state["_compiled_call_impl"]:
        module.compile(**dict(state["_compiled_call_impl"]))


class _CountedStep:
    """Does what a scheduler's wrapper of `step` does, which cannot be pickled."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self._optimizer()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    def __reduce__(self) -> Recipe:
        return _CountedStep, (self._optimizer(),)


@for_instances_of("torch.optim.optimizer.Optimizer")
def _optimizer(optimizer: Any, homeward: bool) -> Recipe | None:
    """Its pickle keeps three attributes, and so drops its hooks and whatever a subclass adds."""
    if type(optimizer).__getstate__ is not sys.modules["torch"].optim.Optimizer.__getstate__:
        return None
    state = optimizer.__getstate__()
    for name, item in vars(optimizer).items():
        if name == "step" and hasattr(item, "_wrapped_by_lr_sched"):
            state[name] = _CountedStep(optimizer)
            continue
        is_bookkeeping = name.startswith(("_zero_grad_profile", "_warned"))
        is_empty_hook_table = type(item) is OrderedDict and not item
        if not is_bookkeeping and not is_empty_hook_table:
            state[name] = item
    return copyreg.__newobj__, (type(optimizer),), state  # type: ignore[attr-defined]


@for_instances_of("torch._library.custom_ops.CustomOpDef")
def _custom_op(op: Any, homeward: bool) -> Recipe:
    """The other process defines the operator anew, with all that has been registered for it."""
    kernels = tuple((device, closed_over(inspect.unwrap(kernel), "fn")) for device, kernel in op._backend_fns.items())
    rules = (op._abstract_fn, op._backward_fn, op._setup_context_fn, op._vmap_fn, tuple(op._torch_dispatch_fns.items()))
    casts = tuple((device, dtype) for device, dtype in getattr(op, "_autocast_dtype", {}).items() if dtype)
    return _define_op, ((op._namespace, op._name, op._schema, op._init_fn), kernels, casts, *rules)


def _define_op(head: Any, kernels: Any, casts: Any, fake: Any, backward: Any, setup: Any, vmap: Any, modes: Any) -> Any:
    op = _torch().library.CustomOpDef(*head)
    for device, kernel in kernels:
        op.register_kernel(device, kernel)
    for device, dtype in casts:
        op.register_autocast(device, dtype)
    for kind, rule in modes:
        op.register_torch_dispatch(kind, rule)
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup)
    if vmap:
        op.register_vmap(vmap)
    return op


def custom_ops() -> list[tuple[Any, Any]]:
    """List the operators of `torch.library.custom_op`, each with its function."""
    known = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return [(op, op._init_fn) for op in list(known.values())]


@for_instances_of("torch._ops.OpOverloadPacket", "torch._ops.OpOverload")
def _operator(op: Any, homeward: bool) -> Recipe:
    return pkgutil.resolve_name, (f"torch:ops.{op}",)
