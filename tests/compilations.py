"""Observing what a call compiles."""

import contextlib

import jax

_LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"


@contextlib.contextmanager
def record_compilations():
    """Yield a list of the names of the programs that are lowered, even if a cache has them."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        if event == _LOWERING_EVENT:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
