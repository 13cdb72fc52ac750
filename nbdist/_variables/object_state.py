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
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")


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
    """Return an object's frame and state. Each case here has its counterpart in `set_state`."""
    kind = type(value)
    if kind in MAPPINGS or kind in COLLECTIONS:
        return _take_apart_container(value)
    if kind is CellType:
        return Parts((), definitions.cell_contents(value))
    if kind is FunctionType and recipes.of(value) is None:
        state = definitions.function_state(value, value.__globals__ is definitions.main_namespace())
        return Parts(value.__closure__ or (), (tuple(state), tuple(state.values())))
    if issubclass(kind, type):
        return _take_apart_class(value)
    if memory.is_array(value):
        contents = Contents(tensors.resolved(value))
        if not memory.is_tensor(value):
            return Parts((kind, value.shape, str(value.dtype)), (contents,))
        attributes = torch_values.attributes(value)
        return Parts((kind,), (contents, value.requires_grad, attributes, *torch_values.extras(value, gradients)))
    return _take_apart_reduced(value)


def _take_apart_class(cls: type) -> Parts:
    attributes = tuple(definitions.class_attributes(cls).items())
    if issubclass(cls, enum.Enum):
        attributes = tuple((name, item) for name, item in attributes if not _is_enum_machinery(name, item))
        members = library_recipes.members_states(cls)
        if members:
            attributes += ((_MEMBERS, members),)
    return Parts((type(cls), cls.__bases__), attributes)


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
    if isinstance(item, enum.Enum | DynamicClassAttribute):
        return True
    return name[0] == "_" == name[-1] and name[1] != "_"  # as in `_member_map_`


def _take_apart_reduced(value: Any) -> Parts:
    """Take apart any other object, by its recipe or as pickle would.

    What makes the object is its frame. The rest is its state if it can be set a second time, and frame otherwise.
    """
    kind = type(value)
    cache = definitions.reduce_cache(value)
    if cache is not None:
        return Parts(cache, ())
    if tensors.is_sparse(value):
        return Parts(tensors.reduce_sparse(value), (), computed=True)
    recipe = remaking.recipe(value)
    reduced = recipe or anatomy.reduce(value)
    if isinstance(reduced, str):  # It is pickled by its global name.
        return Parts((reduced,), ())
    found = anatomy.of_recipe(reduced)
    make, arguments, state, items, pairs, setter = found
    if hugging_face.has_padding_of_last_call(value):
        state = hugging_face.without_padding(state)
    if recipe and setter and state is not None:  # Our own setters can be called again.
        return Parts((make, arguments), (setter, tuple(state), tuple(state.values())), computed=True)

    # These are the last arguments of `_set_reduced_state`. A dict is spread out, since unpickling only copies from it.
    if type(state) is dict:
        filling = (True, tuple(state), tuple(state.values()), items, pairs)
    else:
        filling = (False, (), state, items, pairs)
    is_made_whole = recipe and state is None
    if setter or is_made_whole or _has_native_setstate(kind):
        return Parts((make, arguments, filling), (), computed=True)
    computed = bool(recipe) or _customises_pickling(kind) or type(state) is tuple
    return Parts((make, arguments), (found.starts_blank, *filling), computed)


def _has_native_setstate(kind: type) -> bool:
    """A __setstate__ written in C may ignore a second call, as pybind11's does."""
    return hasattr(kind, "__setstate__") and not isinstance(kind.__setstate__, FunctionType)


def _customises_pickling(kind: type) -> bool:
    if cloudpickles.reducer_for(kind):
        return True
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in _PICKLING_HOOKS)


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
        _set_class_attributes(target, dict(state))
    elif memory.is_array(target):
        _set_array_state(target, *state)
    elif len(state) == 3:  # It came from a recipe with a setter.
        setter, keys, values = state
        setter(target, dict(zip(keys, values, strict=True)))
    else:
        _set_reduced_state(target, *state)


def _set_class_attributes(cls: Any, new: dict[str, Any]) -> None:
    old = dict(take_apart(cls).state)
    library_recipes.set_members_states(cls, new.pop(_MEMBERS, ()))
    for name in old.keys() - new.keys():
        if not name.startswith("__"):
            delattr(cls, name)
    for name, item in new.items():
        if name not in old or old[name] is not item:
            setattr(cls, name, item)


def set_layout(target: Any, state: tuple[Any, ...]) -> None:
    """Give a tensor the shape and strides of a patch, before `set_state` copies the elements in.

    After the likes of `t_()`, the notebook's tensor still lies in the same memory. Its twin must do so too, or the
    other views of that memory would get wrong values.
    """
    if not memory.is_tensor(target) or not state or type(state[0]) is not Contents:
        return
    source, layout = state[0]
    if layout is None:
        return
    start, end = memory.extent(target)
    wanted_start, wanted_end = layout.extent
    if end - start == wanted_end - wanted_start and target.dtype == source.dtype:
        strides = [step // layout.itemsize for step in layout.strides]
        target.data = target.detach().as_strided(layout.shape, strides)


def _set_array_state(
    target: Any, contents: Contents, requires_grad: bool = False, attributes: Any = (), *extras: Any
) -> None:
    source = contents.array
    keeps_memory = contents.layout is not None or not memory.is_tensor(target)
    if keeps_memory and target.shape == source.shape and target.dtype == source.dtype:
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
