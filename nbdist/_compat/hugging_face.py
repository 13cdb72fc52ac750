"""What transformers keeps outside a model's or a tokenizer's pickle, or keeps in it without its being state."""

import gc
import sys
from typing import Any
from weakref import WeakValueDictionary

_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()  # fast tokenizers, by the id of their backend


def register_model_classes() -> None:
    """Call this after unpickling. A model's `__init__` registers which outputs its class can record.

    Pickle skips `__init__`, and `output_hidden_states=True` would then give None.
    """
    module = sys.modules.get("transformers.modeling_utils")
    registry = getattr(module, "_CAN_RECORD_REGISTRY", None)
    base = getattr(module, "PreTrainedModel", None)
    if registry is None or base is None:
        return
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
        # The key is a name, and a notebook's class may have been defined again under it.
        if str(cls) not in registry or cls.__module__ == "__main__":
            dict.__setitem__(registry, str(cls), cls._can_record_outputs)


def has_padding_of_last_call(value: Any) -> bool:
    """Whether it is a fast tokenizer's backend that still has the padding or truncation of the last call.

    Each call sets both anew, so they are no state. In a `tokenizers.Tokenizer` that stands alone, they are.
    """
    cls = type(value)
    if (cls.__module__, cls.__name__) != ("tokenizers", "Tokenizer"):
        return False
    if value.padding is None and value.truncation is None:
        return False
    base = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    if base is None:
        return False
    if getattr(_owners.get(id(value)), "_tokenizer", None) is not value:
        tokenizers = [found for found in gc.get_objects() if issubclass(type(found), base)]
        _owners.update({id(vars(tokenizer).get("_tokenizer")): tokenizer for tokenizer in tokenizers})
    return id(value) in _owners


def without_padding(state: bytes) -> bytes:
    """A backend's state is JSON with these keys near its start. The vocabulary after them is too large to parse."""
    start = state.index(b'"truncation":')
    end = state.index(b',"added_tokens":')
    return state[:start] + b'"truncation":null,"padding":null' + state[end:]


def first_indices(dataset: Any, count: int) -> list[int]:
    """For a dataset that has been shuffled or split, return the rows of its table that it begins with."""
    if not issubclass(type(dataset), getattr(sys.modules.get("datasets"), "Dataset", ())):
        return []
    indices = vars(dataset).get("_indices")
    return [] if indices is None else list(indices.column(0).slice(0, count).to_pylist())
