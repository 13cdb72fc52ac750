"""The settings that torchrun takes, which differ between versions of torch."""

from importlib import metadata

# The fields of torch's LaunchConfig that can be written as text, and what torchrun calls them.
FLAGS = {"run_id": "--rdzv-id", "rdzv_configs": "--rdzv-conf"} | {
    name: "--" + name.replace("_", "-")
    for name in (
        *("max_restarts", "monitor_interval", "rdzv_backend", "rdzv_endpoint", "role", "local_addr", "start_method"),
        *("event_log_handler", "signals_to_handle", "shutdown_timeout"),
    )
}
VARIABLES = {"log_line_prefix_template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"}  # it has no flag before torch 2.14
FIELDS = (*FLAGS, *VARIABLES, "rdzv_timeout")


def torch_version() -> str:
    """Read it without importing torch. The build is left out, since a login node may have the one for CPUs."""
    try:
        return metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return "(not installed)"


def first_torch_with(field: str) -> str | None:
    """Return the release that brought in a field of LaunchConfig, or None if this torch has the field."""
    if field == "shutdown_timeout" and torch_version().startswith(("2.10.", "2.11.")):
        return "2.12"
    return None
