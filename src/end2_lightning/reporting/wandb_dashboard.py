"""Define the W&B workspace of `end2 dashboard`, with a panel only for what `wandb_logger.py` has logged.

wandb-workspaces is optional, so it is imported on use.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.config import LoggerConfig
from end2_lightning.metrics.specs import HEADLINE_COLUMNS, METRIC_FORMATS
from end2_lightning.reporting.ablation_charts import SWEEP_PREFIX, AblationChart
from end2_lightning.reporting.tracking import compute_final_metrics, list_curve_keys
from end2_lightning.reporting.wandb_logger import (
    RESULTS_KEY,
    SweepSummary,
    is_logged_in,
    list_logged_figures,
)
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import write_json

if TYPE_CHECKING:
    from wandb_workspaces.reports.v2 import LinePlot
    from wandb_workspaces.workspaces import Workspace

#: The models in a bar plot, as the prefixes of their keys.
ROLE_PREFIXES = ("ensemble", "individual", "student", "control")
#: A section opens on the figure whose name starts with the earliest of these.
LEADING_FIGURE_PREFIXES = ("against_", "methods", "reliability")
#: The results table follows this many panels, and so completes the first row of a section.
RESULTS_PANEL_INDEX = 2


@dataclass(frozen=True)
class LoggedStudy:
    """A sweep or a single run that was logged to W&B.

    Attributes:
        title: The name of its section.
        logger: Its `logger` config.
        runs: Its finished jobs.
        summary: The content of a sweep's summary run, or None for a single run.
    """

    title: str
    logger: LoggerConfig
    runs: list[RunDirectory]
    summary: SweepSummary | None


def publish_dashboard(
    entity: str, project: str, studies: Sequence[LoggedStudy], output_path: Path | None
) -> str:
    """Save the dashboard as a new view of a W&B project.

    Args:
        entity: The W&B user or team.
        project: The W&B project.
        studies: What was logged to the project, newest first.
        output_path: If not None, the definition is written to this JSON file and nothing is uploaded.

    Returns:
        The view's URL, or `output_path`.
    """
    dashboard = build_dashboard(entity, project, studies)
    if output_path is not None:
        definition = dashboard._to_model().spec.model_dump_json(by_alias=True, exclude_none=True)
        write_json(output_path, json.loads(definition))
        return str(output_path)
    if not is_logged_in():
        raise UserError(
            "dashboard requires a W&B login. Run `wandb login`, or add output=FILE.json to write only its definition.",
            code="wandb_error",
        )
    return str(dashboard.save().url)


def build_dashboard(entity: str, project: str, studies: Sequence[LoggedStudy]) -> Workspace:
    """Return the unsaved workspace for the `studies` in the W&B `project` of `entity`. Its first section is open."""
    try:
        from wandb_workspaces.reports.v2 import LinePlot
        from wandb_workspaces.workspaces import Section, Workspace
    except ImportError as error:
        raise UserError(
            "dashboard requires wandb-workspaces. Install end2-lightning[dashboard].",
            code="missing_dependency",
        ) from error

    # A panel shows every run that has its keys, so a repeated study needs only the section of its newest sweep.
    panels_by_section: dict[str, list[Any]] = {}
    for study in sorted(studies, key=lambda study: study.summary is None):
        if study.title not in panels_by_section:
            panels_by_section[study.title] = _build_study_panels(study)

    metric_keys: set[str] = set()
    curve_keys: list[str] = []
    for study in studies:
        for run in study.runs:
            metric_keys.update(compute_final_metrics(run))
            curve_keys += list_curve_keys(run)
    panels_by_section["Metrics of each job"] = _build_bar_plots(metric_keys)
    panels_by_section["Training"] = [
        LinePlot(title=key.removeprefix("curve/"), x="epoch", y=[key])
        for key in dict.fromkeys(curve_keys)
    ]

    sections: list[Section] = []
    for name, panels in panels_by_section.items():
        if panels:
            sections.append(Section(name=name, panels=panels, is_open=not sections))
    return Workspace(entity=entity, project=project, name="EnD2", sections=sections)


def _build_study_panels(study: LoggedStudy) -> list[Any]:
    """Return the study's main figure, its first chart and its results table, and then its other charts and figures."""
    from wandb_workspaces.reports.v2 import MediaBrowser, WeavePanelSummaryTable

    prefix = ""
    directory = study.runs[0].path
    line_plots = []
    if study.summary is not None:
        prefix = SWEEP_PREFIX
        directory = study.summary.directory
        line_plots = [_build_line_plot(chart) for chart in study.summary.charts]

    figure_paths = list_logged_figures(directory, study.logger.log_model)
    figure_keys = sorted(figure_paths, key=lambda key: _rank_figure(figure_paths[key]))
    figures = [MediaBrowser(media_keys=[prefix + key]) for key in figure_keys]
    panels: list[Any] = [*figures[:1], *line_plots, *figures[1:]]
    panels.insert(RESULTS_PANEL_INDEX, WeavePanelSummaryTable(table_name=prefix + RESULTS_KEY))
    return panels


def _rank_figure(path: Path) -> int:
    for rank, prefix in enumerate(LEADING_FIGURE_PREFIXES):
        if path.stem.startswith(prefix):
            return rank
    return len(LEADING_FIGURE_PREFIXES)


def _build_line_plot(chart: AblationChart) -> LinePlot:
    from wandb_workspaces.reports.v2 import LinePlot

    return LinePlot(
        title=f"{_get_metric_title(chart.metric)} against {chart.axis}",
        title_x=chart.axis,
        x=chart.x_key,
        y=list(chart.lines),
    )


def _build_bar_plots(metric_keys: set[str]) -> list[Any]:
    """Return a bar plot for each headline metric that has any of the logged `metric_keys`."""
    from wandb_workspaces.reports.v2 import BarPlot

    bar_plots = []
    for metric in HEADLINE_COLUMNS:
        candidate_keys = [f"{prefix}/{metric}" for prefix in ROLE_PREFIXES]
        keys: list[Any] = [key for key in candidate_keys if key in metric_keys]
        if keys:
            bar_plots.append(BarPlot(title=_get_metric_title(metric), metrics=keys))
    return bar_plots


def _get_metric_title(metric: str) -> str:
    """Return the label of `metric` without a percent sign, because W&B gets fractions."""
    return METRIC_FORMATS[metric].label.removesuffix(" %")
