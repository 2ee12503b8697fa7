"""Choosing the device of a public call, so that a GPU never makes the call slower."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._execution.platforms import get_platform, has_accelerator, target, use_platform
from jaxdiscrim._execution.threads import count_cores

type Device = Any  # `jax.Device` is a native class that type checkers cannot use.

# Accelerator overheads, independent of the arithmetic. `docs/devices.md` has the method.
_LATENCY_SECONDS = 0.03
_TRANSFER_BYTES_PER_SECOND = 2e9
_NO_PLACEMENT = contextlib.nullcontext(False)


def place_call(
    leaves: Sequence[Any], estimate_seconds: Callable[[], float]
) -> contextlib.AbstractContextManager[bool]:
    """Run the body on the device that suits these arguments, with that device's strategies.

    Args:
        leaves: The leaves of the call's arguments.
        estimate_seconds: Returns the run time of the call on one CPU core.

    Returns:
        A context that yields whether the arguments are all host data, placed by cost.
    """
    if not has_accelerator() or target.value.platform:
        return _NO_PLACEMENT
    return _enter_device(leaves, estimate_seconds)


@contextlib.contextmanager
def _enter_device(leaves: Sequence[Any], estimate_seconds: Callable[[], float]) -> Iterator[bool]:
    device = _find_requested_device(leaves)
    if not is_eager():  # The transformation decides where its own operations run.
        with use_platform(get_platform(device)) if device else contextlib.nullcontext():
            yield False
        return
    is_automatic = device is None
    if is_automatic:
        byte_count = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray | jax.Array))
        is_accelerator_faster = is_faster_on_accelerator(estimate_seconds(), byte_count)
        device = get_accelerator() if is_accelerator_faster else get_host_device()
    with jax.default_device(device), use_platform(get_platform(device)):
        yield is_automatic


@contextlib.contextmanager
def leave_ambient_mesh() -> Iterator[None]:
    """Replace `jax.set_mesh` with its first device, or an eager call is replicated on all."""
    if not is_eager() or (mesh := jax.sharding.get_mesh()).empty:
        yield
        return
    with jax.set_mesh(None), jax.default_device(mesh.local_devices[0]):
        yield


def is_faster_on_accelerator(cpu_seconds: float, byte_count: int) -> bool:
    """Whether a job of `cpu_seconds` on one core outweighs the transfer of `byte_count` bytes."""
    # Memory bandwidth and serial stages keep a job from scaling with the core count.
    parallel_seconds = cpu_seconds / math.sqrt(count_cores())
    return parallel_seconds > _LATENCY_SECONDS + byte_count / _TRANSFER_BYTES_PER_SECOND


def is_on_same_accelerator(*arrays: Any) -> bool:
    """Whether these are all concrete JAX arrays on the same accelerators."""
    if not all(isinstance(array, jax.Array) and is_concrete(array) for array in arrays):
        return False
    first, *others = (array.devices() for array in arrays)
    return all(devices == first for devices in others) and "cpu" not in map(get_platform, first)


def get_accelerator() -> Device:
    """The device that JAX would use by default."""
    return jax.local_devices()[0]


@functools.cache
def get_host_device() -> Device:
    """The CPU, or the accelerator if `JAX_PLATFORMS` excludes the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return get_accelerator()


def _find_requested_device(leaves: Sequence[Any]) -> Device | None:
    """The device that the caller requested, in JAX's own order of precedence."""
    data_device = None
    for leaf in leaves:
        if isinstance(leaf, Mesh) and not leaf.empty:
            return leaf.local_devices[0]
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            device = min(leaf.sharding.addressable_devices, key=operator.attrgetter("id"))
            if leaf.committed:
                return device
            # Keys and scalars are on the accelerator only because JAX creates everything there.
            is_data = leaf.ndim > 0 and leaf.dtype != np.uint32
            data_device = device if is_data and get_platform(device) == "gpu" else data_device
    if not is_eager():
        return None
    return jax.default_device.value or data_device
