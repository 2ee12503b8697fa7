"""Checking that an optional dependency is installed."""

import importlib.util


def require_extra(module: str, extra: str) -> None:
    """Raise `ImportError` unless `module`, which the extra installs, can be imported."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"jaxdiscrim.{extra} needs {module}; in a clone of jaxdiscrim, run "
            f'`pip install ".[{extra}]"`.'
        )
