"""The units in which tables and figures show the uncertainties of each task."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UncertaintyUnit:
    """A unit's name on an axis and in a sentence, and whether its axes are logarithmic."""

    axis_label: str
    description: str
    is_logarithmic: bool


NATS = UncertaintyUnit("nats", "nats", is_logarithmic=False)

#: By task name.
UNCERTAINTY_UNITS = {
    "classification": NATS,
    "multilabel": NATS,
    "regression": UncertaintyUnit("variance", "the target's units, squared", is_logarithmic=True),
    "multi_regression": UncertaintyUnit(
        "scaled variance", "the targets' variances, summed", is_logarithmic=True
    ),
}
