"""Normalising the distinct labels of a sample, and rejecting implausible classes."""

import contextlib
import unicodedata
from collections.abc import Hashable

from jaxdiscrim._data.frames import Names

_INVISIBLE_CHARACTERS = "\ufeff\u200b\0"  # A byte order mark, a zero-width space and padding.
_MISSING_MARKERS = {"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "?"}
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
_PLACEHOLDERS = {"-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
_MAX_FRACTIONAL_CLASSES = 10


def sort_labels(labels: Names) -> Names:
    """The distinct labels in the order of classes: numbers, and then text."""
    return tuple(sorted(set(labels), key=lambda label: (isinstance(label, str), label)))


def strip_label(label: Hashable) -> Hashable:
    """Strip surrounding whitespace from a text label. Other labels are unchanged."""
    return label.strip().strip(_INVISIBLE_CHARACTERS).strip() if isinstance(label, str) else label


def require_plausible_classes(
    classes: Names, declared: Names, name: str, kind: str = "label"
) -> None:
    """Raise for a marker of missing values, or two spellings of one label, unless `declared`."""
    takes_classes = name != "groups" and kind == "label"
    suggestion = "give it a categorical dtype" + " or list them in `classes=`" * takes_classes
    spellings: dict[Hashable, Hashable] = {}
    # A dash is a real class when it means "negative".
    is_dash_class = len(classes) <= 2 or "+" in classes
    markers = _MISSING_MARKERS | _SPREADSHEET_ERRORS | (set() if is_dash_class else _PLACEHOLDERS)
    for label in classes:
        if label in markers and label not in declared:
            raise ValueError(
                f"{name} holds the text {label!r}, which usually marks a missing {kind}; drop "
                "those rows, or parse it as a missing value. If all its values are real, "
                f"{suggestion}."
            )
        other = spellings.setdefault(_normalize_spelling(label), label)
        if other != label and not (label in declared and other in declared):
            raise ValueError(
                f"{name} holds both {other!r} and {label!r}, which look like one {kind}; spell it "
                f"one way. If they differ, {suggestion}."
            )


def require_discrete(classes: Names, name: str) -> None:
    """Raise if the labels appear to be a continuous variable."""
    if len(classes) <= _MAX_FRACTIONAL_CLASSES:
        return
    if fractional_labels := [label for label in classes if isinstance(label, float) and label % 1]:
        raise ValueError(
            f"{name} looks continuous: it has {len(classes)} distinct values, such as "
            f"{fractional_labels[0]}. Cut it into classes, or list them in `classes=`."
        )


def _normalize_spelling(label: Hashable) -> Hashable:
    """A key that ignores letter case, spacing, final punctuation, Unicode form and notation."""
    if isinstance(label, bool):
        return str(label).casefold()
    if not isinstance(label, str):
        return label
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".,;")
    with contextlib.suppress(ValueError):
        return int(text)  # Exactly, since long identifiers differ beyond a float's digits.
    with contextlib.suppress(ValueError):
        return float(text) if "." in text else text
    return text
