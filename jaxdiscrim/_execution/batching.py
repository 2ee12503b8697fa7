"""Running a kernel over many items in batches: bounded memory, a progress bar, and a mesh."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdiscrim._core.memory import align_buffer
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.platforms import is_gpu, target
from jaxdiscrim._execution.progress import create_progress_bar
from jaxdiscrim._execution.threads import count_threads, create_parallel_map

Kernel = Callable[[Any, Any], Any]

_GPU_BATCH_SIZE_COUNT = 16


def map_batches(
    kernel: Kernel,
    shared: Any,
    items: Any,
    *,
    batch_size: int,
    mesh: Mesh | None = None,
    unit: str = "item",
    n_summed: int = 1,
) -> Any:
    """Apply `kernel(shared, batch)` to `items` a batch at a time, and concatenate the results.

    An eager call loops on the host, so that it can show progress and be interrupted, and returns
    NumPy arrays. A traced one loops on the device and is differentiable, in bounded memory too.

    Args:
        kernel: A module-level function, so that it compiles once. Its results have a leading
            batch axis, and no item's result may depend on other items.
        shared: A pytree that is passed unsplit to every batch.
        items: A pytree whose leaves all have the mapped axis first.
        batch_size: The maximum number of items on one device at a time.
        mesh: The devices to shard each batch over.
        unit: The unit label of the progress bar.
        n_summed: Each group of this many consecutive items gives one result, their sum.
    """
    mesh = _read_mesh(mesh)
    n_devices = 1 if mesh is None else mesh.size
    n_items = len(jax.tree.leaves(items)[0])
    size = n_devices * _choose_batch_size(-(-n_items // n_devices), batch_size)
    if not is_eager():
        loop = functools.partial(_loop_on_device, kernel, mesh, size, n_summed)
        if mesh is not None and jax.sharding.get_abstract_mesh().explicit_axes:
            loop = jax.sharding.auto_axes(loop, out_sharding=PartitionSpec())
        return loop(shared, items)

    compiled_kernel = _compile_kernel(kernel, mesh)
    items_per_step = size * (count_threads() if mesh is None else 1)
    items, shared = jax.device_get(items), jax.tree.map(align_buffer, shared)
    if mesh is not None or n_items > items_per_step:
        shared = _replicate_shared(shared, mesh)

    def allocate_output(leaf: np.ndarray) -> np.ndarray:
        return np.zeros((n_items // n_summed, *leaf.shape[1:]), leaf.dtype)

    def store_batch(rows: np.ndarray, output: np.ndarray, leaf: np.ndarray) -> None:
        if n_summed == 1:
            output[rows[0] : rows[-1] + 1] = leaf[: len(rows)]
        else:
            np.add.at(output, rows // n_summed, leaf[: len(rows)])

    def dispatch_batch(rows: np.ndarray) -> Any:
        padded = np.minimum(rows[0] + np.arange(size), n_items - 1)
        batch_result = compiled_kernel(shared, _take_items(items, padded))
        return jax.copy_to_host_async(batch_result) if is_gpu() else jax.device_get(batch_result)

    def dispatch_all() -> Generator[tuple[np.ndarray, Any]]:
        with create_parallel_map(dispatch_batch) as dispatch_batches:
            for rows in iterate_batches(n_items, items_per_step, unit):
                batch_rows = np.split(rows, range(size, len(rows), size))
                yield from zip(batch_rows, dispatch_batches(batch_rows), strict=True)

    results = None
    # Pairing each batch with the next dispatches that one first, so a GPU is busy during the copy.
    with contextlib.closing(dispatch_all()) as dispatched:
        for (indices, batch_result), _ in itertools.pairwise(itertools.chain(dispatched, [()])):
            batch_result = jax.device_get(batch_result)
            results = jax.tree.map(allocate_output, batch_result) if results is None else results
            jax.tree.map(functools.partial(store_batch, indices), results, batch_result)
    return results


def _choose_batch_size(item_count: int, max_size: int) -> int:
    """Choose the batch size. Large GPU batches are balanced, and rounded to limit recompilation."""
    if item_count <= max_size or not is_gpu():
        return min(item_count, max_size)
    step = math.ceil(max_size / _GPU_BATCH_SIZE_COUNT)
    balanced_size = item_count / math.ceil(item_count / max_size)
    return min(step * math.ceil(balanced_size / step), max_size)


def count_workers(mesh: Mesh | None) -> int:
    """Count the devices or threads that `map_batches` uses."""
    validated_mesh = _read_mesh(mesh)
    return count_threads() if validated_mesh is None else validated_mesh.size


def _replicate_shared(shared: Any, mesh: Mesh | None) -> Any:
    """Copy to the devices once. Across processes only the jitted call can place every leaf."""
    if mesh is not None and mesh.is_multi_process:
        return jax.device_get(shared)
    return jax.device_put(shared, None if mesh is None else NamedSharding(mesh, PartitionSpec()))


def _take_items(items: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], items)


def iterate_batches(n_items: int, size: int, unit: str) -> Iterator[np.ndarray]:
    """Yield the row indices of each batch, with a delayed progress bar if there are several."""
    if n_items <= size:
        yield np.arange(n_items)
        return
    with create_progress_bar(total=n_items, unit=unit) as progress_bar:
        for start in range(0, n_items, size):
            rows = np.arange(start, min(start + size, n_items))
            yield rows
            progress_bar.update(len(rows))


@functools.partial(jit, static_argnums=(0, 1, 2, 3))
def _loop_on_device(
    kernel: Kernel, mesh: Mesh | None, size: int, n_summed: int, shared: Any, items: Any
) -> Any:
    n_items = len(jax.tree.leaves(items)[0])
    run_batch = functools.partial(_compile_kernel(kernel, mesh), shared)
    rows = np.minimum(np.arange(n_items + -n_items % size), n_items - 1)
    if len(rows) == size:
        results = run_batch(_take_items(items, rows))
    else:
        results = jax.lax.map(jax.checkpoint(run_batch), _take_items(items, rows.reshape(-1, size)))
        results = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), results)

    def reduce_leaf(leaf: jax.Array) -> jax.Array:
        if n_summed == 1:
            return leaf[:n_items]
        return jnp.sum(leaf[:n_items].reshape(-1, n_summed, *leaf.shape[1:]), axis=1)

    return jax.tree.map(reduce_leaf, results)


def _read_mesh(mesh: Any) -> Mesh | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh with devices, got {mesh!r}; pass "
            "`jax.make_mesh((jax.device_count(),), ('devices',))`."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _run_batch(kernel: Kernel, shared: Any, batch: Any) -> Any:
    with target(target.value._replace(is_batched=True)):
        return kernel(shared, batch)


@functools.lru_cache(maxsize=64)
def _compile_kernel(kernel: Kernel, mesh: Mesh | None) -> Kernel:
    if mesh is None:
        return functools.partial(jit(_run_batch, serial=True, static_argnums=0), kernel)
    replicated_spec, sharded_spec = PartitionSpec(), PartitionSpec(mesh.axis_names)
    sharded_kernel = jax.shard_map(
        functools.partial(_run_batch, kernel),
        mesh=mesh,
        in_specs=(replicated_spec, sharded_spec),
        out_specs=sharded_spec,
        check_vma=False,
    )
    return jit(sharded_kernel, out_shardings=NamedSharding(mesh, replicated_spec))
