"""Class labels of any kind, to and from the integer codes that kernels work with."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdiscrim._core.memory import copy_aligned
from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._data.frames import Names, get_categories, restore_mask
from jaxdiscrim._data.label_validation import (
    require_discrete,
    require_plausible_classes,
    sort_labels,
    strip_label,
)
from jaxdiscrim._data.tables import is_missing

_SMALL_LABEL_LIMIT = 2**16  # Labels from zero up to this are counted, not sorted.


class Labels(NamedTuple):
    """Encoded labels.

    Attributes:
        codes: The index in `classes` of each row's label.
        declared_order: The order of a categorical dtype, if that is not the order of `classes`.
    """

    codes: Int[Array, " n"]
    classes: Names
    declared_order: Names | None = None


def encode_labels(
    labels: Any,
    classes: Any = None,
    name: str = "y",
    *,
    keep_on_device: bool = False,
    is_verbatim: bool = False,
    rows: Bool[np.ndarray, " n"] | None = None,
) -> Labels:
    """Check and encode labels. Text is stripped of surrounding whitespace.

    Args:
        labels: One label per row.
        classes: The possible labels. By default those present, sorted. Traced labels need them,
            and get the code -1 if they are not among them.
        name: The argument name of `labels` for error messages.
        keep_on_device: Whether to encode a JAX array of small integers without copying it.
        is_verbatim: Whether every distinct label is a class, however it is spelled.
        rows: A mask of the concrete labels to encode, if not all.
    """
    class_names = None if classes is None else _convert_to_names(classes)
    if class_names is not None and len(set(class_names)) < len(class_names):
        raise ValueError(f"classes must not repeat a label, got {class_names}.")
    is_on_host = is_concrete(labels) and getattr(labels, "is_fully_addressable", True)
    if not is_on_host:
        if class_names is None:
            raise ValueError(
                f"{name} is traced or sharded over processes, so its classes cannot be read; "
                "pass them as `classes=[0, 1, ...]`."
            )
        return Labels(
            _match_on_device(_convert_to_vector(labels, name), np.asarray(class_names)), class_names
        )
    factorized = _factorize_on_device(_convert_to_vector(labels, name)) if keep_on_device else None
    present, codes = factorized or _factorize_labels(_read_labels(labels, name, rows))
    verbatim_labels = set(present if is_verbatim else class_names or ())
    stripped = tuple(label if label in verbatim_labels else strip_label(label) for label in present)
    if "" in stripped and "" not in verbatim_labels:
        row = np.isin(codes, [code for code, label in enumerate(stripped) if label == ""]).argmax()
        raise ValueError(
            f"{name} has a missing label in row {row}, a blank; {_describe_remedy(name)}"
        )

    declared_order = None
    if class_names is None:
        class_names = present if stripped == present else sort_labels(stripped)
        categories, is_ordered = get_categories(labels) or ((), False)
        categories = tuple(
            dict.fromkeys(categories if is_verbatim else map(strip_label, categories))
        )
        if not is_verbatim:
            require_plausible_classes(class_names, categories, name)
        if name != "groups" and not categories:
            require_discrete(class_names, name)
        order = tuple(filter(set(class_names).__contains__, categories))
        declared_order = order if is_ordered and order != class_names else None
    if stripped == class_names:
        return Labels(codes, class_names, declared_order)
    code_by_label = {label: code for code, label in enumerate(class_names)}
    if unknown := [label for label in stripped if label not in code_by_label]:
        raise ValueError(
            f"{name} holds {unknown[0]!r}, which is not among the classes {class_names}."
        )
    positions = np.array([code_by_label[label] for label in stripped], np.int32)
    recoded = _gather_codes(positions, codes) if factorized else positions[codes]
    return Labels(recoded, class_names, declared_order)


def sort_unnamed_classes(classes: Names | None, name: str) -> Names | None:
    """Return the sorted numeric labels that correspond to classes 0, 1, ... of an unnamed model."""
    if classes and not all(isinstance(label, numbers.Real) for label in classes):
        raise ValueError(
            f"{name} has the classes {classes}, but the model does not name its own; name them in "
            f"the order of its means, as in `GaussianMixture(means, labels={list(classes)})`."
        )
    return classes and sort_labels(classes)


def require_unambiguous_order(declared_order: Names | None, name: str, suggestion: str) -> None:
    """Reject a positional setting if it could follow the declared or the sorted class order."""
    if declared_order is not None:
        raise ValueError(
            f"{name} is given by position, but the labels declare the order {declared_order}, "
            f"while classes are sorted as {sort_labels(declared_order)}; {suggestion}."
        )


def make_class_array(classes: Names) -> np.ndarray:
    """The classes as an array, of objects if NumPy would otherwise change some of them."""
    array = np.array(classes)
    return array if _convert_to_names(array) == classes else np.array(classes, object)


def decode_labels(codes: Any, classes: Names | None) -> Any:
    """Return the labels of `codes`. Traced codes of text labels are unchanged.

    So is a code of -1, except that it becomes None on the host if -1 is a label.
    """
    if classes is None:
        return codes
    table = make_class_array(classes)
    if is_concrete(codes) and getattr(codes, "is_fully_addressable", True):
        codes = np.asarray(codes)
        is_failed = codes < 0
        return (
            np.where(
                is_failed, np.array(None if -1 in classes else -1), table.astype(object)[codes]
            )
            if is_failed.any()
            else table[codes]
        )
    if table.dtype.kind not in "fiub":
        return codes
    return jnp.where(codes < 0, -1, jnp.asarray(table)[codes])


def _factorize_on_device(labels: Array) -> tuple[Names, Array] | None:
    """`_factorize_labels` for small integers. Only a presence mask is copied to the host."""
    if labels.dtype.kind != "i" or not labels.size or not is_eager():
        return None
    with jax.enable_x64(labels.dtype.itemsize == 8):
        is_present = np.asarray(_find_present_labels(labels))
        if is_present[-1]:
            return None
        present = np.flatnonzero(is_present)
        is_code = labels.dtype == np.int32 and present[-1] == len(present) - 1
        codes = labels if is_code else _gather_codes(is_present.cumsum(dtype=np.int32) - 1, labels)
    return tuple(present.tolist()), codes


@jax.jit
def _find_present_labels(labels: Int[Array, " n"]) -> Bool[Array, " limit+1"]:
    """A flag for each small label, and a last one for all the others."""
    labels = labels.astype(jnp.promote_types(labels.dtype, np.int32))
    bins = jnp.where((labels >= 0) & (labels < _SMALL_LABEL_LIMIT), labels, _SMALL_LABEL_LIMIT)
    return jnp.zeros(_SMALL_LABEL_LIMIT + 1, np.int32).at[bins].set(1, mode="promise_in_bounds") > 0


@jax.jit
def _gather_codes(table: Int[Array, " m"], indices: Int[Array, " n"]) -> Int[Array, " n"]:
    return table[indices.astype(np.int32)]


@jax.jit
def _match_on_device(labels: Array, classes: Array) -> Int[Array, " n"]:
    matches = labels[:, None] == classes
    return jnp.where(matches.any(axis=1), matches.argmax(axis=1), -1).astype(jnp.int32)


def _convert_to_names(labels: Any) -> Names:
    """Convert to Python values, except NumPy dates, which would become integers."""
    is_time = isinstance(labels, np.ndarray) and labels.dtype.kind in "Mm"
    return tuple(labels if is_time else np.asarray(labels, object).tolist())


def _convert_to_vector(labels: Any, name: str) -> Any:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"{name} must hold one label per row, got shape {labels.shape}.")
    return labels


def find_missing_labels(labels: Any) -> Bool[Any, " n"]:
    """Which labels are None, NaN, masked or blank."""
    if not (is_concrete(labels) and getattr(labels, "is_fully_addressable", True)):
        return jnp.isnan(_convert_to_vector(labels, "y"))
    array, missing_mask = _convert_labels(labels, "y")
    if array.dtype.kind in "OU":
        for label in set(array[~missing_mask].tolist()):
            if strip_label(label) == "":
                missing_mask[~missing_mask] = array[~missing_mask] == label
    return missing_mask


def _describe_remedy(name: str) -> str:
    return "drop that row" + ', or give the procedure missing="drop"' * (name == "y") + "."


def _read_labels(labels: Any, name: str, rows: np.ndarray | None) -> np.ndarray:
    array, missing_mask = _convert_labels(labels, name)
    if rows is not None:
        return array[rows]
    if missing_mask.any():
        raise ValueError(
            f"{name} has a missing label in row {missing_mask.argmax()}; {_describe_remedy(name)}"
        )
    return array


def _convert_labels(labels: Any, name: str) -> tuple[np.ndarray, Bool[np.ndarray, " n"]]:
    """The labels as a vector, and a new mask of the missing ones."""
    labels = restore_mask(labels)
    array = np.asarray(labels)
    if array.dtype.kind == "T" or (array.dtype.kind in "US" and not hasattr(labels, "dtype")):
        array = np.asarray(labels, object)  # Or a NaN in a list would become the class "nan".
    array = _convert_to_vector(array, name)
    missing_mask = (
        np.ma.getmaskarray(labels).flatten() if np.ma.isMA(labels) else np.zeros(len(array), bool)
    )
    if array.dtype.kind in "fMm":
        missing_mask = missing_mask | ~np.isfinite(array)
    elif array.dtype == object and any(map(is_missing, set(array))):
        missing_mask = missing_mask | np.array([is_missing(label) for label in array])
    return array, missing_mask


def _factorize_labels(labels: np.ndarray) -> tuple[Names, Any]:
    """The sorted distinct labels and their codes, without sorting the rows."""
    if labels.dtype == object:
        classes = sort_labels(tuple(set(labels)))
        code_by_label = {label: code for code, label in enumerate(classes)}
        return classes, np.fromiter(map(code_by_label.__getitem__, labels), np.int32, len(labels))
    if (
        labels.dtype.kind == "i"
        and labels.size
        and labels.min() >= 0
        and labels.max() < _SMALL_LABEL_LIMIT
    ):
        is_present = np.bincount(labels) > 0
        codes = (
            copy_aligned(labels, np.int32)
            if is_present.all()
            else (is_present.cumsum(dtype=np.int32) - 1)[labels]
        )
        return tuple(np.flatnonzero(is_present).tolist()), codes
    distinct = np.unique(labels)
    return _convert_to_names(distinct), np.searchsorted(distinct, labels).astype(np.int32)
