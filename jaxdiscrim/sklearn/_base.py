"""The adapter from scikit-learn's estimator interface to a procedure."""

import dataclasses
import numbers
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from jaxdiscrim._core.pytree import publish_in
from jaxdiscrim._data.factors import get_source_columns
from jaxdiscrim._data.frames import (
    find_positions,
    get_column_names,
    is_frame,
    is_record,
    restore_mask,
)
from jaxdiscrim._data.labels import encode_labels
from jaxdiscrim._data.tables import read_numbers
from jaxdiscrim._distributions.sample import Sample


@dataclass_transform()
def generate_constructor[E](estimator: type[E]) -> type[E]:
    """Generate the constructor that scikit-learn requires, which only stores its arguments."""
    return publish_in("jaxdiscrim.sklearn")(dataclasses.dataclass(eq=False, repr=False)(estimator))


class Estimator(BaseEstimator):
    """Holds the settings of a procedure, and after `fit` its result."""

    _procedure: ClassVar[Any]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.get_params(deep=False).get("missing", "raise") != "raise"
        return tags

    def _get_settings(self) -> dict[str, Any]:
        """The arguments of the procedure: all parameters but those that only scikit-learn has."""
        parameters = self.get_params(deep=False)
        return {
            name: value._make_procedure() if isinstance(value, Estimator) else value
            for name, value in parameters.items()
            if name not in ("random_state", "n_components")
        }

    def _make_procedure(self) -> Any:
        return self._procedure(**self._get_settings())

    def _fit_procedure(self, X: Any, y: Any, sample_weight: Any) -> Self:
        procedure, X = self._make_procedure(), self._validate_rows(X, reset=True)
        if y is None:
            sample = Sample(X, weights=sample_weight, missing=procedure.missing)
        else:  # In scikit-learn, `classes_` holds every distinct label.
            labels = encode_labels(y, is_verbatim=True)
            sample = Sample(X, labels.codes, weights=sample_weight, missing=procedure.missing)
            sample = sample.attach_labels(labels)
        self._check_sample(sample)
        seed = getattr(self, "random_state", 0)
        key = (
            seed if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31)
        )
        self.result_ = jax.device_get(procedure.fit(sample, key=key))
        for name, value in vars(self.result_).items():
            setattr(self, f"{name}_", value)
        return self

    def _check_sample(self, sample: Sample) -> None:
        """Check against the data any parameter that the procedure does not receive."""

    def _call_result(self, method: str, X: Any, **options: Any) -> Any:
        check_is_fitted(self)
        result = getattr(self.result_, method)(self._validate_rows(X, reset=False), **options)
        return np.require(result, requirements="W")

    def _validate_rows(self, X: Any, *, reset: bool) -> Any:
        """Apply scikit-learn's checks to `X`. jaxdiscrim checks the values and reports indices."""
        X = restore_mask(X)
        if isinstance(X, list | tuple) and X and is_record(X[0]):
            if not reset:
                return X
            X = read_numbers(X)[0]
        if is_frame(X):
            if not reset and self.result_.rule.columns is not None:
                columns = get_source_columns(self.result_.rule.columns)
                find_positions(get_column_names(X, "X"), columns, "X")
                X = X[list(columns)]
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(
            self,
            read_numbers(X)[0] if np.ma.isMA(X) else X,
            reset=reset,
            dtype=[np.float64, np.float32],
            ensure_all_finite=False,
            ensure_min_samples=2 if reset else 1,
        )
