"""The packages of the `store` extra, which are imported only when needed."""

import importlib


def require(*modules: str, purpose: str) -> None:
    """Import some modules, or say how to install them."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"{purpose} needs `{module}`, which could not be imported. "
                "Install the extra shardwise[store]: in a clone, "
                'pip install ".[store]"'
            ) from error
