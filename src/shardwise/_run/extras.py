"""The packages of the optional extras, which are imported only when needed."""

import importlib


def require(*modules: str, purpose: str, extra: str = "store") -> None:
    """Import some modules, or say how to install them."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"{purpose} needs `{module}`, which could not be imported. "
                f"Install the extra shardwise[{extra}]: in a clone, "
                f'pip install ".[{extra}]"'
            ) from error
