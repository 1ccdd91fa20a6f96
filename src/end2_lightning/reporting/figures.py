"""The types, colors and labels that all figures share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from end2_lightning.artifacts.predictions import RunPredictions

#: Based on the palette of Okabe and Ito, which readers with color blindness can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#6A3D9A")
BLACK = "#000000"
GRAY = "#999999"
GRID_COLOR = "#eeeeee"
ROLE_COLORS = {"ensemble": BLACK, "member": GRAY, "control": COLORS[2], "student": COLORS[0]}
SPLIT_COLORS = {"test": COLORS[0], "ood": COLORS[1]}
SPLIT_LABELS = {"test": "in-distribution", "ood": "OOD"}
MAX_SCATTER_POINTS = 2000
#: The methods' names in figures. Tables use their config names.
METHOD_NAMES = {
    "ensemble": "Ensemble",
    "member": "One member",
    "individual (members)": "Members",
    "individual": "Single network",
    "control": "Control",
    "end": "EnD",
    "end2": "EnD²",
    "end2_proxy": "EnD² (proxy)",
    "end2_matched": "EnD² (matched)",
    "end2_direct": "EnD² (direct)",
    "prior_network": "Prior Network",
    "mc_dropout": "MC dropout",
    "multi_head": "Multi-head",
    "logit_gaussian": "Logit Gaussian",
    "laplace": "Laplace",
    "evidential": "Evidential",
}


@dataclass(frozen=True)
class Plot:
    """A figure that is drawn lazily.

    Attributes:
        name: The stem of the figure's file names.
        caption: The text below the figure.
        draw: Draws the figure.
        title: The heading above the figure, if any.
        png: An earlier rendering of the figure, which is used in place of `draw`.
    """

    name: str
    caption: str
    draw: Callable[[], Figure]
    title: str = ""
    png: bytes | None = None


@dataclass(frozen=True)
class PlottedModel:
    """One model of a run.

    Attributes:
        name: The model's key in `predictions`, such as `student`.
        predictions: The predictions of all the run's models.
    """

    name: str
    predictions: RunPredictions

    def get_uncertainties(self, split_name: str) -> dict[str, np.ndarray]:
        """Return the model's total, data and knowledge uncertainty [N] on `split_name`, omitting any that it lacks."""
        return self.predictions.get_uncertainties(self.name, split_name)


def format_method_name(name: str) -> str:
    """Return the published name of the method or variant `name`. A custom name is unchanged.

    >>> format_method_name("end_aux_annealed")
    'EnD + aux, annealed'
    """
    method, auxiliary_marker, suffix = name.partition("_aux")
    if method not in METHOD_NAMES:
        return name
    if not auxiliary_marker:
        return METHOD_NAMES[method]
    options = suffix.replace("_", ", ")
    return f"{METHOD_NAMES[method]} + aux{options}"


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` with at most `max_length` characters, ending in an ellipsis if it was longer."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - 1]}…"


def set_plain_tick_labels(axis: Axis) -> None:
    """Label the logarithmic `axis` with plain numbers. The default labels use mathtext, which reports disable."""
    axis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
