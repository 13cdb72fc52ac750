"""Takes one object apart, and puts new parts into an existing one.

An object has a *frame*, fixed when it is made, and a *state*, which can be replaced in place. When the
notebook changes an object's state, the rank's twin gets the new state, and all that hold the twin see it.
When the frame changes, the twin is replaced.
"""

import copyreg
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from types import CellType, CodeType, DynamicClassAttribute, FunctionType
from typing import Any, NamedTuple

from .._compat import cloudpickles, library_recipes, recipes, torch_values
from .._serialize import arrays, definitions, memory, remaking, tensors
from .blocks import Block

_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, deque, bytearray)
_MEMBERS = "__members__"
_BLANK_MAKERS = (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]


class Parts(NamedTuple):
    frame: tuple[Any, ...]
    state: tuple[Any, ...]
    computed: bool = False  # made by the object's own code, so parts may be temporaries


class Contents(NamedTuple):
    """The elements of an array, apart from the array's identity."""

    array: Any
    # In a patch: how the notebook's array lies in the memory that it had when last sent. None if it has left that.
    layout: memory.Layout | None = None


def take_apart(value: Any, gradients: bool = True) -> Parts:
    kind = type(value)
    if kind in _MAPPINGS or kind in _SEQUENCES or kind is set:
        frame = (kind, getattr(value, "default_factory", None), getattr(value, "maxlen", None))
        attributes = tuple(getattr(value, "__dict__", {}).items())
        if kind in _MAPPINGS:
            return Parts(frame, (tuple(value), tuple(value.values()), attributes))
        if kind is set and all(type(item) is str for item in value):  # their order differs between processes
            return Parts(frame, (tuple(sorted(value)), (), attributes))
        return Parts(frame, (bytes(value) if kind is bytearray else tuple(value), (), attributes))
    if kind is CellType:
        return Parts((), definitions.cell_contents(value))
    if kind is FunctionType and recipes.of(value) is None:
        state = definitions.function_state(value, value.__globals__ is definitions.main_namespace())
        return Parts(value.__closure__ or (), (tuple(state), tuple(state.values())))
    if issubclass(kind, type):
        attributes = tuple(definitions.class_attributes(value).items())
        if issubclass(value, enum.Enum):
            attributes = tuple((name, item) for name, item in attributes if not _is_enum_machinery(name, item))
            attributes += ((_MEMBERS, members),) if (members := library_recipes.members_states(value)) else ()
        return Parts((kind, value.__bases__), attributes)
    if memory.is_array(value):
        contents = Contents(tensors.resolved(value))
        if memory.is_tensor(value):
            return Parts(
                (kind,),
                (contents, value.requires_grad, torch_values.attributes(value), *torch_values.extras(value, gradients)),
            )
        return Parts((kind, value.shape, str(value.dtype)), (contents,))
    return _take_apart_reduced(value)


def _is_enum_machinery(name: str, item: object) -> bool:
    return isinstance(item, enum.Enum | DynamicClassAttribute) or (name[0] == "_" == name[-1] and name[1] != "_")


def _take_apart_reduced(value: Any) -> Parts:
    kind = type(value)
    if (cache := definitions.reduce_cache(value)) is not None:
        return Parts(cache, ())
    if tensors.is_sparse(value):
        return Parts(tensors.reduce_sparse(value), (), computed=True)
    reducer = cloudpickles.reducer_for(kind) if kind is not CodeType else None
    recipe = remaking.recipe(value)
    reduced = recipe or (reducer(value) if reducer else value.__reduce_ex__(5))
    if isinstance(reduced, str):
        return Parts((reduced,), ())
    make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
    if recipe and setter and state is not None:
        return Parts((make, arguments), (setter, tuple(state), tuple(state.values())), True)
    # The instance's dict is no object of its own: unpickling copies it.
    fields = (True, tuple(state), tuple(state.values())) if type(state) is dict else (False, (), state)
    parts = (*fields, None if items is None else tuple(items), None if pairs is None else tuple(pairs))
    computed = bool(recipe or reducer) or any(
        getattr(kind, name, None) is not getattr(object, name, None)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    )
    # A __setstate__ written in C may ignore a second call, as pybind11's does.
    if setter or (recipe and state is None) or not isinstance(getattr(kind, "__setstate__", take_apart), FunctionType):
        return Parts((make, arguments, parts), (), True)
    return Parts((make, arguments), (make in _BLANK_MAKERS, *parts), computed or type(state) is tuple)


def set_state(target: Any, state: tuple[Any, ...]) -> None:
    """Give `target` a state that `dissect` took from its twin."""
    kind = type(target)
    if not state and kind is not CellType and not issubclass(kind, type):
        return
    if kind is Block:
        target.refill(*state)
    elif kind in _MAPPINGS or kind in _SEQUENCES or kind is set:
        first, second, attributes = state
        target.clear()
        if kind in _MAPPINGS:
            _set_items(target, zip(first, second, strict=True))
        else:
            (target.update if kind is set else target.extend)(first)
        _replace_attributes(target, attributes)
    elif kind is CellType:
        definitions.set_cell(target, state)
    elif kind is FunctionType:
        definitions.set_function_state(target, dict(zip(*state, strict=True)))
    elif issubclass(kind, type):
        old, new = dict(take_apart(target).state), dict(state)
        library_recipes.set_members_states(target, new.pop(_MEMBERS, ()))
        for name in old.keys() - new.keys():
            if not name.startswith("__"):
                delattr(target, name)
        for name, item in new.items():
            if name not in old or old[name] is not item:
                setattr(target, name, item)
    elif memory.is_array(target):
        _set_array_state(target, *state)
    elif len(state) == 3:
        state[0](target, dict(zip(*state[1:], strict=True)))
    else:
        _set_reduced_state(target, *state)


def set_layout(target: Any, state: tuple[Any, ...]) -> None:
    """Follow the likes of `t_()` over the same memory, so that other views of it keep their values."""
    if memory.is_tensor(target) and state and type(state[0]) is Contents and (wanted := state[0].layout) is not None:
        (start, end), (first, last) = memory.extent(target), wanted.extent
        if end - start == last - first and target.dtype == state[0].array.dtype:
            target.data = target.detach().as_strided(wanted.shape, [step // wanted.itemsize for step in wanted.strides])


def _set_array_state(
    target: Any, contents: Contents, requires_grad: bool = False, attributes: Any = (), *extras: Any
) -> None:
    source = contents.array
    if (contents.layout or not memory.is_tensor(target)) and (target.shape, target.dtype) == (
        source.shape,
        source.dtype,
    ):
        arrays.overwrite(target, source)
    else:
        target.requires_grad_(False).data = source.detach().to(target.device)
    if memory.is_tensor(target):
        target.requires_grad_(requires_grad)
        _replace_attributes(target, attributes)
        torch_values.set_extras(target, extras)


def _set_reduced_state(target: Any, blank: bool, is_dict: bool, keys: Any, state: Any, items: Any, pairs: Any) -> None:
    state = dict(zip(keys, state, strict=True)) if is_dict else state
    if items is not None or pairs is not None:
        target.clear()
    if blank:
        _replace_attributes(target, ())
    if items:
        target.extend(items)
    _set_items(target, pairs or ())
    if state is None:
        return
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, item in slots.items():
        setattr(target, name, item)


def _set_items(target: Any, pairs: Any) -> None:
    for key, item in pairs:
        target[key] = item


def _replace_attributes(target: Any, attributes: Any) -> None:
    if type(target).__dictoffset__:
        vars(target).clear()
        vars(target).update(attributes)
