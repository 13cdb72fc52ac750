"""Listens to what the Hugging Face Trainer and Lightning log."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any

Hear = Callable[[dict[str, float]], None]
_BOOKKEEPING = re.compile(r"epoch|total_flos|num_input_tokens_seen|.*_(runtime|per_second|time)")


def hooks(hear: Hear) -> dict[str, Callable[[Any], None]]:
    """Return what to call with each module once it is imported."""
    found: dict[str, Callable[[Any], None]] = {"transformers.trainer_callback": partial(_trainer, hear)}
    for package in ("lightning.pytorch", "pytorch_lightning"):
        found[f"{package}.trainer.connectors.logger_connector.logger_connector"] = partial(_lightning, hear)
    return found


def _trainer(hear: Hear, module: Any) -> None:
    def read(_: Any, args: Any, state: Any, control: Any, logs: Any, *__: Any, **___: Any) -> Any:
        return {name: value for name, value in logs.items() if name != "train_loss"}, state.global_step

    _listen(module.CallbackHandler, "on_log", read, hear)


def _lightning(hear: Hear, module: Any) -> None:
    def read(connector: Any, metrics: Any, *_: Any, **__: Any) -> Any:
        return metrics, connector.trainer.global_step

    _listen(getattr(module, "_LoggerConnector", None), "log_metrics", read, hear)


def _listen(owner: Any, method: str, read: Callable[..., tuple[Mapping[str, Any], int]], hear: Hear) -> None:
    """Wrap a logging method. `read` gets the same arguments, and picks out the values and the step."""
    original = getattr(owner, method, None)
    if original is None:
        return

    @wraps(original)
    def logged(*args: Any, **kwargs: Any) -> Any:
        values, step = read(*args, **kwargs)
        numbers: dict[str, float] = {}
        for name, value in values.items():
            with suppress(TypeError, ValueError, RuntimeError):
                if not _BOOKKEEPING.fullmatch(name):
                    numbers[name] = float(value)
        if numbers:
            hear(numbers | {"step": step})
        return original(*args, **kwargs)

    setattr(owner, method, logged)
