"""Running one kernel on rows that are sharded over a mesh."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxdiscrim._core.pytree import Pytree, static

_MAX_INT32_ROW_COUNT = 2**31 - 1


class Shards(Pytree):
    """The mesh axes that split the rows. With none, every method is the identity."""

    axes: tuple[str, ...] = static(default=())

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def index(self) -> Int[Array, ""] | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: Any) -> Any:
        return lax.psum(tree, self.axes) if self.axes else tree

    def max(self, tree: Any) -> Any:
        return lax.pmax(tree, self.axes) if self.axes else tree

    def min(self, tree: Any) -> Any:
        return lax.pmin(tree, self.axes) if self.axes else tree

    def get_row_indices(self, n_own: int) -> Int[Array, " n_own"]:
        """The global indices of this shard's rows."""
        return lax.iota(choose_count_dtype(n_own * self.count), n_own) + self.get_first_row_index(
            n_own
        )

    def get_first_row_index(self, n_own: int) -> Int[Array, ""]:
        return jnp.asarray(self.index, choose_count_dtype(n_own * self.count)) * n_own

    def sum_before(self, value: Array) -> Array:
        """The total of a scalar over the shards that hold earlier rows."""
        shard_indices = np.arange(self.count)
        return (self.sum((shard_indices == self.index) * value) * (shard_indices < self.index)).sum(
            dtype=value.dtype
        )


def choose_count_dtype(n_rows: int) -> type[np.signedinteger]:
    """Return an integer dtype that can count `n_rows`. float32 is inexact above 2^24."""
    if n_rows <= _MAX_INT32_ROW_COUNT:
        return np.int32
    if not jax.enable_x64.value:
        raise ValueError(
            f"Counting {n_rows:,} rows needs 64-bit integers; call inside `jax.enable_x64(True)`. "
            "The data may stay in float32."
        )
    return np.int64


def get_row_sharding(x: Any) -> NamedSharding | None:
    """How the rows of `x` are split over devices, if they are."""
    if not isinstance(x, jax.Array):
        return None
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if is_traced else x.sharding
    if not isinstance(sharding, NamedSharding):
        if sharding.is_fully_replicated:
            return None
    elif not any(sharding.spec[1:]):
        is_split = any(sharding.spec)
        return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0])) if is_split else None
    raise ValueError(
        f"x is sharded as {sharding}, but only its rows can be split; pass "
        "`jax.device_put(x, NamedSharding(mesh, PartitionSpec(axis_name)))`."
    )


def get_row_axes(sharding: NamedSharding) -> tuple[str, ...]:
    """The names of the mesh axes that split the rows."""
    (axes,) = sharding.spec
    return axes if isinstance(axes, tuple) else (axes,)


def make_partition_specs(tree: Any, rows: PartitionSpec) -> Any:
    """Return `rows` for the `declare_per_row` fields of `tree`, and replicated specs elsewhere."""
    if not isinstance(tree, Pytree):
        return PartitionSpec()
    fields = dataclasses.fields(tree)  # type: ignore[arg-type]
    return tree.copy_with(
        **{
            field.name: rows
            if field.metadata.get("per_row")
            else make_partition_specs(getattr(tree, field.name), rows)
            for field in fields
            if not field.metadata.get("static")
        }
    )
