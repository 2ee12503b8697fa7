"""The platform that a kernel is traced for, from which its strategies and block sizes follow."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
from jax import lax

type Platform = Literal["cpu", "gpu"]


class Target(NamedTuple):
    """What a kernel is traced for.

    Attributes:
        platform: Every accelerator counts as "gpu". None leaves it to JAX's default device.
        is_batched: Whether the kernel is one of a batch that already occupies the whole device.
    """

    platform: Platform | None = None
    is_batched: bool = False


# Part of the key of every `jit` cache, so a kernel traced for one target never serves another.
target = jax.make_user_context(Target())


@functools.cache
def has_accelerator() -> bool:
    """Whether JAX has a backend other than the CPU."""
    return jax.default_backend() != "cpu"


def get_platform(device: Any) -> Platform:
    """The platform of a device, or of a value of `jax.default_device`."""
    return "cpu" if getattr(device, "platform", device) == "cpu" else "gpu"


def is_gpu() -> bool:
    """Whether the current call runs on an accelerator."""
    if platform := target.value.platform:
        return platform == "gpu"
    device = jax.default_device.value
    return has_accelerator() if device is None else get_platform(device) == "gpu"


@contextlib.contextmanager
def use_platform(platform: Platform) -> Iterator[None]:
    """Use the strategies and block sizes of `platform`, on whichever device runs the work."""
    with target(target.value._replace(platform=platform)):
        yield


def trace_per_platform[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Defer the choice of platform to lowering, if the device is unknown while tracing.

    That is so under the user's `jit` on a machine with an accelerator: tracers have no device.
    """

    @functools.wraps(function)
    def trace_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if target.value.platform or jax.default_device.value or not has_accelerator():
            return function(*args, **kwargs)

        def trace_for_platform(platform: Platform) -> R:
            with use_platform(platform):
                return function(*args, **kwargs)

        return lax.platform_dependent(
            cpu=lambda: trace_for_platform("cpu"), default=lambda: trace_for_platform("gpu")
        )

    return trace_function
