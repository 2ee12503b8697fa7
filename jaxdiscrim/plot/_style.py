"""Shared plotting utilities: axes, colours and text escaping."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
LINES = ("-", "--", "-.", ":")
GREY = "#7F7F7F"
SEQUENTIAL = "cividis"
DIVERGING = "PuOr_r"


def get_axes(ax: Axes | None) -> Axes:
    """The caller's axes, or those of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def escape_text(text: Any) -> str:
    """Escape a user-supplied label so that Matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def get_line_style(index: int) -> dict[str, Any]:
    """The colour and dashes of a series, so that it differs from its neighbours in both."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINES[index % len(LINES)]}


def get_point_style(index: int) -> dict[str, Any]:
    """The colour and marker of a group of points."""
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}
