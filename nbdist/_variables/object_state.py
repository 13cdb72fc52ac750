"""The parts of one of the notebook's objects, and how they are put into its twin.

An object has a *frame*, fixed when it is made, and a *state*, which can be replaced in place. When the
notebook changes an object's state, the rank's twin gets the new state, and all that hold the twin see it.
When the frame changes, the twin is replaced.

The work is done by `_serialize.anatomy`. This module lays its parts out as fingerprints need them. Sweep records
hold those fingerprints, so the layout must not change.
"""

import enum
from types import CellType, DynamicClassAttribute, FunctionType
from typing import Any, NamedTuple

from .._compat import cloudpickles, hugging_face, library_recipes, recipes, torch_values
from .._serialize import anatomy, arrays, definitions, memory, remaking, tensors
from .._serialize.anatomy import COLLECTIONS, MAPPINGS, Anatomy
from .blocks import Block

_MEMBERS = "__members__"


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
    if kind in MAPPINGS or kind in COLLECTIONS:
        return _take_apart_container(value)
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


def _take_apart_container(value: Any) -> Parts:
    kind = type(value)
    frame = (kind, getattr(value, "default_factory", None), getattr(value, "maxlen", None))
    attributes = tuple(getattr(value, "__dict__", {}).items())
    if kind in MAPPINGS:
        return Parts(frame, (tuple(value), tuple(value.values()), attributes))
    if kind is bytearray:
        return Parts(frame, (bytes(value), (), attributes))
    return Parts(frame, (anatomy.of_container(value).items, (), attributes))


def _is_enum_machinery(name: str, item: object) -> bool:
    return isinstance(item, enum.Enum | DynamicClassAttribute) or (name[0] == "_" == name[-1] and name[1] != "_")


def _take_apart_reduced(value: Any) -> Parts:
    kind = type(value)
    if (cache := definitions.reduce_cache(value)) is not None:
        return Parts(cache, ())
    if tensors.is_sparse(value):
        return Parts(tensors.reduce_sparse(value), (), computed=True)
    recipe = remaking.recipe(value)
    reduced = recipe or anatomy.reduce(value)
    if isinstance(reduced, str):
        return Parts((reduced,), ())
    found = anatomy.of_recipe(reduced)
    make, arguments, state, items, pairs, setter = found
    if hugging_face.has_padding_of_last_call(value):
        state = hugging_face.without_padding(state)
    if recipe and setter and state is not None:
        return Parts((make, arguments), (setter, tuple(state), tuple(state.values())), True)
    # The instance's dict is no object of its own: unpickling copies it.
    fields = (True, tuple(state), tuple(state.values())) if type(state) is dict else (False, (), state)
    parts = (*fields, items, pairs)
    computed = bool(recipe or cloudpickles.reducer_for(kind)) or any(
        getattr(kind, name, None) is not getattr(object, name, None)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    )
    # A __setstate__ written in C may ignore a second call, as pybind11's does.
    if setter or (recipe and state is None) or not isinstance(getattr(kind, "__setstate__", take_apart), FunctionType):
        return Parts((make, arguments, parts), (), True)
    return Parts((make, arguments), (found.starts_blank, *parts), computed or type(state) is tuple)


def set_state(target: Any, state: tuple[Any, ...]) -> None:
    """Give `target` a state that `take_apart` took from its twin."""
    kind = type(target)
    if not state and kind is not CellType and not issubclass(kind, type):
        return
    if kind is Block:
        target.refill(*state)
    elif kind in MAPPINGS:
        keys, values, attributes = state
        pairs = tuple(zip(keys, values, strict=True))
        anatomy.refill(target, Anatomy(kind, (), dict(attributes), pairs=pairs), blank=True)
    elif kind in COLLECTIONS:
        anatomy.refill(target, Anatomy(kind, (), items=state[0]), blank=False)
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
    if is_dict:
        state = dict(zip(keys, state, strict=True))
    anatomy.refill(target, Anatomy(type(target), (), state, items, pairs), blank=blank)


def _replace_attributes(target: Any, attributes: Any) -> None:
    if type(target).__dictoffset__:
        vars(target).clear()
        vars(target).update(attributes)
