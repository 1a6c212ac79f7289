"""What the plots share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None) -> Axes:
    """The user's axes, or those of a new figure."""
    return ax or plt.subplots(layout="constrained")[1]


def line_in_band(ax: Axes, x: Any, curves: Sequence[Any], label: str, level: float) -> None:
    """Draw the first curve, and shade between the other two in its color."""
    middle, lower, upper = curves
    [line] = ax.plot(x, middle, linewidth=1.2, label=label)
    style = {"alpha": 0.25, "linewidth": 0, "color": line.get_color()}
    ax.fill_between(x, lower, upper, label=f"{100 * level:g}% band", **style)
