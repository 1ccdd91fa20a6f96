"""Look up the metrics of `definitions.py` by column, group or task. This module does not import torch."""

from dataclasses import replace

from end2_lightning.metrics.definitions import METRIC_SPECS, PER_OUTPUT_METRIC_NAMES
from end2_lightning.metrics.schema import MetricFormat, MetricGroup, MetricSpec, PredictiveMetric
from end2_lightning.utils.errors import UserError, find_closest_match


def get_metric_specs[Spec: MetricSpec](
    spec_type: type[Spec], task_name: str | None = None
) -> list[Spec]:
    """Return the records of the class `spec_type`: those that the task `task_name` reports, or by default all."""
    specs = [spec for spec in METRIC_SPECS if isinstance(spec, spec_type)]
    if task_name is None:
        return specs
    return [spec for spec in specs if spec.supports_task(task_name)]


def find_metric_spec(column: str) -> MetricSpec | None:
    """Return the record behind a result `column`, such as `val_agreement_in` or `f1/<label>`, or None if unknown."""
    column_name = column.partition("/")[0].removeprefix("val_")
    for spec in METRIC_SPECS:
        if column_name in spec.get_column_names():
            return spec
    return None


def get_result_columns(*groups: MetricGroup) -> tuple[str, ...]:
    """Return the columns of results.csv that belong to `groups`, without their `val_` counterparts."""
    columns: list[str] = []
    for spec in METRIC_SPECS:
        if spec.group in groups:
            columns += spec.get_column_names()
    return tuple(columns)


def get_report_columns(*groups: MetricGroup) -> tuple[str, ...]:
    """Return the columns of `groups` that reports show."""
    columns: list[str] = []
    for spec in METRIC_SPECS:
        if spec.group in groups:
            columns += spec.get_formats()
    return tuple(columns)


def get_predictive_metric_names(task_name: str) -> list[str]:
    """Return the names of the metrics against labels that the task `task_name` reports."""
    return [spec.name for spec in get_metric_specs(PredictiveMetric, task_name)]


def get_macro_averaged_metric_names(task_name: str) -> list[str]:
    """Return the names of the metrics that the task `task_name` averages over its labels or targets."""
    return [
        spec.name
        for spec in get_metric_specs(PredictiveMetric)
        if task_name in spec.macro_averaged_tasks
    ]


def get_per_output_metric_names(task_name: str) -> tuple[str, ...]:
    """Return the names of the metrics that the task `task_name` reports for each label or target."""
    return PER_OUTPUT_METRIC_NAMES.get(task_name, ())


def get_primary_metric_name(task_name: str) -> str:
    """Return the name of the first headline metric of the task `task_name`."""
    specs = get_metric_specs(PredictiveMetric, task_name)
    return next(spec.name for spec in specs if spec.is_headline)


def _collect_formats() -> dict[str, MetricFormat]:
    formats: dict[str, MetricFormat] = {}
    for spec in METRIC_SPECS:
        formats |= spec.get_formats()
    return formats


#: The format of each column that reports show.
METRIC_FORMATS = _collect_formats()
#: The columns of summaries, and those of each report table.
HEADLINE_COLUMNS = tuple(spec.name for spec in METRIC_SPECS if spec.is_headline)
PREDICTIVE_COLUMNS = get_report_columns(MetricGroup.PREDICTIVE)
PER_CLASS_COLUMNS = get_report_columns(MetricGroup.PER_CLASS)
OOD_COLUMNS = get_report_columns(MetricGroup.OOD_DETECTION, MetricGroup.OOD_BASELINE)
DEPLOYMENT_REPORT_COLUMNS = get_report_columns(MetricGroup.DEPLOYMENT)
FIDELITY_COLUMNS = get_report_columns(MetricGroup.FIDELITY)
UNCERTAINTY_COLUMNS = get_report_columns(MetricGroup.UNCERTAINTY)


def get_metric_format(column: str) -> MetricFormat:
    """Return the format of `column`. The label of `<metric>/<OOD set, label or target>` includes the qualifier."""
    metric_name, _, qualifier = column.partition("/")
    metric_format = METRIC_FORMATS[metric_name]
    if not qualifier:
        return metric_format
    return replace(metric_format, label=f"{metric_format.label}, {qualifier}")


def is_higher_better(column: str) -> bool:
    """Return whether higher values of the result `column` are better. For an unknown column it is False.

    >>> is_higher_better("val_ood_auroc_total"), is_higher_better("nll")
    (True, False)
    """
    spec = find_metric_spec(column)
    return spec is not None and spec.higher_is_better


def validate_report_columns(names: list[str] | str) -> list[str]:
    """Return `names`, the value of `report.columns`, as a list.

    Raises:
        UserError: If a name is not a metric that reports can show.
    """
    if not isinstance(names, list):
        names = [names]
    columns = [str(name) for name in names]
    for column in columns:
        metric_name = column.partition("/")[0]
        if metric_name not in METRIC_FORMATS:
            suggestion = find_closest_match(column, METRIC_FORMATS)
            raise UserError(
                f"report.columns contains {column}, which is not a metric. Did you mean {suggestion}?",
                code="unknown_metric",
            )
    return columns


def join_phrases(phrases: list[str]) -> str:
    """Join `phrases` as an English list.

    >>> join_phrases(["a", "b"]), join_phrases(["a", "b", "c"])
    ('a and b', 'a, b, and c')
    """
    if len(phrases) < 3:
        return " and ".join(phrases)
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}"
