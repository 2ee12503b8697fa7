"""The frozen dataclass pytree that every procedure, model, rule and result derives from."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, SupportsIndex, dataclass_transform

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

FORMAT_VERSION = 1
# Pickles refer to the library's pytrees by these names, so that their modules are free to move.
LIBRARY_TYPES: dict[str, type["Pytree"]] = {}


def publish_in[T: type](module: str) -> Callable[[T], T]:
    """Decorate a class so that pickles name it by the public `module` that exports it."""

    def set_module(cls: T) -> T:
        cls.__module__ = module
        return cls

    return set_module


def static(**options: Any) -> Any:
    """Declare a static field: a hashable non-leaf value whose change triggers recompilation.

    Args:
        **options: Keyword arguments for `dataclasses.field`, such as `default`.

    Returns:
        The dataclass field.
    """
    return dataclasses.field(metadata={"static": True}, **options)


def declare_per_row(**options: Any) -> Any:
    """Declare a result field that has one entry per row, and so is sharded like the rows."""
    return dataclasses.field(metadata={"per_row": True}, **options)


def declare_per_cluster(axis: int = 0, **options: Any) -> Any:
    """Declare a result field whose `axis` has one entry per cluster, and is permuted with them."""
    return dataclasses.field(metadata={"cluster_axis": axis}, **options)


@publish_in("jaxdiscrim")
@dataclass_transform(
    frozen_default=True,
    field_specifiers=(dataclasses.field, static, declare_per_row, declare_per_cluster),
)
class Pytree:
    """Subclasses are frozen dataclasses and JAX pytrees.

    Constructors may validate. JAX rebuilds instances from tracers and cotangents, which would fail
    validation, so `assemble` and `copy_with` bypass the constructor.
    """

    # None if the constructor is generated; else the fields that it does not set.
    _added_fields: ClassVar[tuple[str, ...] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("jaxdiscrim."):
            LIBRARY_TYPES[cls.__name__] = cls
        _make_dataclass(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        static_names = [field.name for field in fields if field.metadata.get("static")]
        leaf_names = [field.name for field in fields if field.name not in static_names]
        names, keys = (
            static_names + leaf_names,
            [jax.tree_util.GetAttrKey(name) for name in leaf_names],
        )

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            get_value = node.__getattribute__
            return list(map(get_value, leaf_names)), tuple(map(get_value, static_names))

        def flatten_with_keys(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, static_values = flatten(node)
            return list(zip(keys, children, strict=True)), static_values

        def unflatten(static_values: tuple[Any, ...], children: Iterable[Any]) -> Pytree:
            node = object.__new__(cls)
            vars(node).update(zip(names, (*static_values, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def assemble(cls, **fields: Any) -> Self:
        """Create an instance with exactly these fields, without validation.

        Args:
            **fields: The value of every field, by name.

        Returns:
            The instance.
        """
        node = object.__new__(cls)
        node._store(**fields)
        return node

    def copy_with(self, **fields: Any) -> Self:
        """Copy the instance with some fields changed, without validation.

        Args:
            **fields: The new field values, by name.

        Returns:
            The copy.
        """
        node = object.__new__(type(self))
        vars(node).update(vars(self), **fields)
        return node

    def replace(self, **changes: Any) -> Self:
        """Copy the instance with some constructor arguments changed and validated.

        Args:
            **changes: The new constructor arguments, by name.

        Returns:
            The copy.

        Raises:
            TypeError: For a name that the constructor does not take.
        """
        names = list(inspect.signature(type(self)).parameters)
        if unknown_names := [name for name in changes if name not in names]:
            raise TypeError(
                f"{type(self).__name__} has no argument {unknown_names[0]!r}; it takes {names}."
            )
        added_arguments = {name: getattr(self, name) for name in self._added_fields or ()}
        return type(self)(**added_arguments | self._merge_arguments(changes))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        name = type(self).__name__
        if LIBRARY_TYPES.get(name) is not type(self):
            return super().__reduce_ex__(protocol)
        return Pytree.restore, (FORMAT_VERSION, name, vars(self))

    @classmethod
    def restore(cls, version: int, name: str, fields: dict[str, Any]) -> "Pytree":
        """Rebuild a pickled instance. Every pickle calls this, so its signature never changes.

        Args:
            version: The format version of the pickle.
            name: The name that the class had in that version.
            fields: The stored fields.

        Returns:
            The instance.
        """
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The pickled {name} has format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}; upgrade jaxdiscrim."
            )
        return LIBRARY_TYPES[name].assemble(**fields)

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The arguments that rebuild this instance, with `changes`. By default, its attributes."""
        names = inspect.signature(type(self)).parameters
        return {name: changes[name] if name in changes else getattr(self, name) for name in names}

    def _store(self, **fields: Any) -> None:
        """Set fields during construction."""
        vars(self).update(fields)

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = {field.name: getattr(self, field.name) for field in fields if field.repr}
        formatted_fields = (
            f"{name}={_format_field(value)}" for name, value in values.items() if value is not None
        )
        return f"{type(self).__name__}({', '.join(formatted_fields)})"


def _make_dataclass(cls: Any) -> None:
    """Generate a constructor, unless the class defines or inherits one that validates."""
    inherited_names = set(getattr(cls, "__dataclass_fields__", ()))
    if "__init__" in vars(cls):
        cls._added_fields = ()
    is_generated = cls._added_fields is None
    dataclasses.dataclass(
        frozen=True, eq=False, repr=False, init=is_generated, kw_only=not is_generated
    )(cls)
    new_fields = [field for field in dataclasses.fields(cls) if field.name not in inherited_names]
    if new_fields and not is_generated and "__init__" not in vars(cls):
        cls._added_fields += tuple(field.name for field in new_fields)
        cls.__init__ = _extend_constructor(cls.__init__, new_fields)


def _extend_constructor(constructor: Any, fields: list[dataclasses.Field]) -> Any:
    """Return a constructor that also takes `fields`, by keyword."""
    parent_signature = inspect.signature(constructor)
    parameters = [*parent_signature.parameters.values()]
    for field in fields:
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default)
        )
    signature = parent_signature.replace(parameters=parameters)

    @functools.wraps(constructor)
    def initialize(self: Pytree, *args: Any, **kwargs: Any) -> None:
        signature.bind(self, *args, **kwargs)
        self._store(**{field.name: kwargs.pop(field.name, field.default) for field in fields})
        constructor(self, *args, **kwargs)

    initialize.__signature__ = signature  # type: ignore[attr-defined]
    return initialize


def select_tree[T](mask: Bool[Array, "..."], on_true: T, on_false: T) -> T:
    """`jnp.where` for pytrees of matching arrays, whose leading axes are those of `mask`."""

    def select_leaf(a: Array, b: Array) -> Array:
        return lax.select(lax.broadcast_in_dim(mask, a.shape, range(mask.ndim)), a, b)

    return jax.tree.map(select_leaf, on_true, on_false)


def _format_field(value: Any) -> str:
    if isinstance(value, jax.core.Tracer) or not hasattr(value, "dtype"):
        return repr(value)
    if value.size > 12:
        return f"{value.dtype}{list(value.shape)}"
    return " ".join(np.array2string(np.asarray(value), precision=4, separator=", ").split())
