"""Find the config values in which a sweep's methods differ besides the swept ones. Presets may favor one method."""

from collections.abc import Mapping

import pandas as pd

from end2_lightning.hydra_app.overrides import STUDENT_GROUPS
from end2_lightning.reporting.tables import format_value
from end2_lightning.sweeps.aggregation import Job, Sweep

#: These keys and groups identify a method, or do not affect its results.
IGNORED_KEYS = {"model.name", "model._target_", "variant", "paths", "logger", "report", "refresh"}
MISSING_VALUE = "none"


def describe_config_differences(sweep: Sweep) -> str:
    """Return a sentence with the config values that differ between the methods of `sweep`, or an empty string."""
    jobs_by_method = _group_jobs_by_method(sweep)
    configs = {}
    student_methods = []
    keys: list[str] = []
    for method, jobs in jobs_by_method.items():
        configs[method] = _format_config_values(jobs)
        keys.extend(configs[method])
        if jobs[0].run.record.student is not None:
            student_methods.append(method)

    differences = []
    for key in dict.fromkeys(keys):
        group = key.partition(".")[0]
        if key in sweep.swept_keys or key in IGNORED_KEYS or group in IGNORED_KEYS:
            continue
        methods = student_methods if group in STUDENT_GROUPS else list(jobs_by_method)
        values = {method: configs[method].get(key, MISSING_VALUE) for method in methods}
        if len(set(values.values())) > 1:
            differences.append(f"{key} ({_describe_values(values)})")

    if not differences:
        return ""
    return f"The methods differ in {'; '.join(differences)}."


def _group_jobs_by_method(sweep: Sweep) -> dict[str, list[Job]]:
    jobs_by_method: dict[str, list[Job]] = {}
    for job in sweep.jobs:
        config = job.run.config
        method = config.variant if config.variant else config.model.name
        jobs_by_method.setdefault(method, []).append(job)
    return jobs_by_method


def _format_config_values(jobs: list[Job]) -> dict[str, str]:
    """Return the distinct values of each dotted key in `jobs`, joined by "or"."""
    configs = [job.run.record.settings for job in jobs]
    table = pd.json_normalize(configs).astype(object)
    table = table.where(table.notna(), MISSING_VALUE)
    values_by_key = {}
    for key in table:
        texts = [format_value(value) for value in table[key]]
        values_by_key[key] = " or ".join(dict.fromkeys(texts))
    return values_by_key


def _describe_values(values_by_method: Mapping[str, str]) -> str:
    """List the methods that have each value, except for the most frequent value.

    >>> _describe_values({"a": "1", "b": "2", "c": "2"})
    '1 for a, otherwise 2'
    """
    methods_by_value: dict[str, list[str]] = {}
    for method, value in values_by_method.items():
        methods_by_value.setdefault(value, []).append(method)
    sorted_values = sorted(methods_by_value, key=lambda value: len(methods_by_value[value]))

    phrases = []
    for value in sorted_values[:-1]:
        methods = " and ".join(methods_by_value[value])
        phrases.append(f"{value} for {methods}")
    phrases.append(f"otherwise {sorted_values[-1]}")
    return ", ".join(phrases)
