"""Generate tables with known future rows, combining the properties that bias the estimate of a random split.

>>> draw = generate_draw(seed=3, row_count=200)
>>> list(draw.past.columns) == list(draw.future.columns)
True
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

#: Past times are in [0, 1), and future times in [1, FUTURE_END).
FUTURE_END = 1.15
FUTURE_ROW_COUNT = 3000
#: For an example of each time format, the name of the time column and the number of periods in the past.
TIME_FORMATS = {
    "2023-01-31": ("order_date", 540),
    "2023-01": ("month", 18),
    "202301": ("period", 18),
    "Jan 2023": ("billing", 18),
    "2023Q1": ("quarter", 14),
    "2023-W05": ("week", 70),
    "counter": ("week", 70),
}
#: The pandas frequency and the `strftime` pattern of the time formats that are calendar periods.
PERIOD_PATTERNS = {
    "2023-01-31": ("D", "%Y-%m-%d"),
    "2023-01": ("M", "%Y-%m"),
    "202301": ("M", "%Y%m"),
    "Jan 2023": ("M", "%b %Y"),
    "2023Q1": ("Q", "%YQ%q"),
}
START_DATE = "2023-01-02"
ENTITY_COLUMNS = ("customer_id", "patient", "email", "compound", "who", "field_3")
ENTITY_FORMS = ("email", "name", "code", "hash", "integer")
FIRST_NAMES = ("Anna", "Jose", "Priya", "Wei", "Tom", "Ngozi", "Lars", "Fatima", "Oluwa", "Marta")
SYLLABLES = ("ka", "lo", "mi", "ter", "uv", "zo", "bri", "nax", "den", "sha")
REGIONS = np.array(["north", "south", "east", "west"])
PRODUCT_MODEL_COUNT = 24
#: The multiplier of Knuth's multiplicative hash.
HASH_MULTIPLIER = 2654435761


@dataclass(frozen=True)
class Scenario:
    """The properties of one draw.

    Attributes:
        task: `binary`, `regression` or `two_targets`.
        entities: `none`; `new`, if the future has different entities; or `recurring`, if it has the same ones.
        entity_column: The name of the entity column, or None if there is none.
        entity_form: The format of its values, one of `ENTITY_FORMS`.
        rows_per_entity: The mean row count of a new entity. A recurring entity has about twice as many rows.
        entity_noise: The standard deviation of an entity's features around their mean.
        drift: The angle, in radians, by which the target's weight vector rotates during the past.
        time_spelling: A key of `TIME_FORMATS`, or None if there is no time column.
        copies: `none`; `duplicates` of random rows; `oversampled` positives; or `few_oversampled`, for 8 positives.
        placeholder_fraction: The fraction of past and future rows whose measurements are all zero.
        missing_fraction: The fraction of past rows whose last target is missing.
        order: The row order: `time`, `entity` or `shuffled`.
        is_stated: Whether `data.group` and `data.time` are set to the relevant columns.
    """

    task: str
    entities: str
    entity_column: str | None
    entity_form: str
    rows_per_entity: int
    entity_noise: float
    drift: float
    time_spelling: str | None
    copies: str
    placeholder_fraction: float
    missing_fraction: float
    order: str
    is_stated: bool

    @property
    def is_independent(self) -> bool:
        """Whether the rows are i.i.d., apart from duplicates."""
        return self.entities == "none" and not self.drift

    @property
    def time_column(self) -> str | None:
        """The name of the time column, or None if there is none."""
        if self.time_spelling is None:
            return None
        column_name, _ = TIME_FORMATS[self.time_spelling]
        return column_name

    @property
    def targets(self) -> list[str]:
        """The names of the target columns."""
        if self.task == "two_targets":
            return ["y", "y2"]
        return ["y"]

    @property
    def data_settings(self) -> dict[str, Any]:
        """The config values under `data` that a user would set."""
        settings: dict[str, Any] = {"target": "y", "task": "regression"}
        if self.task == "two_targets":
            settings["target"] = self.targets
        if self.task == "binary":
            settings["task"] = "classification"
        if self.is_stated and self.entities == "new" and self.entity_column:
            settings["group"] = self.entity_column
        if self.is_stated and self.drift:
            settings["time"] = self.time_column
        return settings


@dataclass(frozen=True)
class Draw:
    """A generated table, its future rows, and the ground truth of both.

    Attributes:
        scenario: The properties of the table.
        past: The N rows that are available for training.
        future: The F rows that the deployed model receives, with no missing targets.
        entity_ids: The entity [N] of each past row.
        times: The time [N] of each past row. It is a period index if there is a time column.
        source_rows: The index [N] of each past row before duplication, so duplicates have the same value.
        is_placeholder: The mask [N] of the past rows whose measurements are all zero.
        future_entity_ids: The entity [F] of each future row.
        entity_names: The past values of the entity column. It is empty if they are integers.
    """

    scenario: Scenario
    past: pd.DataFrame
    future: pd.DataFrame
    entity_ids: np.ndarray
    times: np.ndarray
    source_rows: np.ndarray
    is_placeholder: np.ndarray
    future_entity_ids: np.ndarray
    entity_names: list[str]


@dataclass(frozen=True)
class _Features:
    """The features of N rows. The discrete ones resemble group IDs or times, but are neither.

    Attributes:
        measurements: Continuous values [N, D], which are similar within an entity.
        region_indices: Indices [N] into `REGIONS`, which are constant within an entity.
        model_indices: Product models [N], which are independent of the entity.
        ages: Ages [N], which are nearly constant within an entity.
        years: Model years [N], which are independent of the time.
    """

    measurements: np.ndarray
    region_indices: np.ndarray
    model_indices: np.ndarray
    ages: np.ndarray
    years: np.ndarray


def sample_scenario(seed: int) -> Scenario:
    """Sample the scenario of `seed`. Its properties are independent, except where a combination is invalid."""
    generator = np.random.default_rng([seed, 0])

    def choose_option[Option](*options: Option) -> Option:
        return options[generator.integers(len(options))]

    task = choose_option("binary", "binary", "binary", "binary", "regression", "two_targets")
    entities = choose_option("none", "none", "new", "new", "recurring")
    drift = choose_option(0.0, 0.0, 0.0, 0.0, 0.7, 2.5)
    has_time_column = drift > 0 or entities == "recurring"
    if not has_time_column:
        has_time_column = choose_option(False, True)
    has_entity_column = entities == "recurring"
    if entities == "new":
        has_entity_column = choose_option(False, True, True)
    copies = choose_option("none", "none", "duplicates", "oversampled", "few_oversampled")
    if task != "binary" and copies != "none":
        copies = "duplicates"  # Oversampling requires classes.

    entity_column = None
    if has_entity_column:
        entity_column = choose_option(*ENTITY_COLUMNS)
    entity_form = choose_option(*ENTITY_FORMS)
    rows_per_entity = choose_option(4, 8, 15)
    entity_noise = choose_option(0.05, 0.15, 0.3)
    time_format = None
    if has_time_column:
        time_format = choose_option(*TIME_FORMATS)
    placeholder_fraction = choose_option(0.0, 0.0, 0.04, 0.1)
    missing_fractions = (0.5, 0.8) if task == "two_targets" else (0.0, 0.0, 0.15)
    missing_fraction = choose_option(*missing_fractions)
    order = choose_option("time", "entity", "shuffled")
    is_stated = choose_option(False, False, False, True)
    return Scenario(
        task=task,
        entities=entities,
        entity_column=entity_column,
        entity_form=entity_form,
        rows_per_entity=rows_per_entity,
        entity_noise=entity_noise,
        drift=drift,
        time_spelling=time_format,
        copies=copies,
        placeholder_fraction=placeholder_fraction,
        missing_fraction=missing_fraction,
        order=order,
        is_stated=is_stated,
    )


def generate_draw(seed: int, row_count: int = 1500) -> Draw:
    """Generate the draw of `seed`, whose past has `row_count` rows before duplication."""
    scenario = sample_scenario(seed)
    generator = np.random.default_rng([seed, 1])
    is_past = np.arange(row_count + FUTURE_ROW_COUNT) < row_count
    entity_ids, times = _sample_entities_and_times(scenario, is_past, generator)
    is_placeholder = generator.random(len(is_past)) < scenario.placeholder_fraction
    rows = _sample_rows(scenario, entity_ids, times, is_placeholder, generator)

    entity_names = []
    if scenario.entity_column:
        entity_values = _sample_entity_values(scenario.entity_form, entity_ids.max() + 1, generator)
        rows.insert(0, scenario.entity_column, entity_values[entity_ids])
        if scenario.entity_form != "integer":
            past_entity_ids = np.unique(entity_ids[is_past])
            entity_names = entity_values[past_entity_ids].tolist()
    if scenario.time_spelling:
        time_column, period_count = TIME_FORMATS[scenario.time_spelling]
        times = np.floor(times * period_count).astype(int)
        rows.insert(0, time_column, _format_periods(times, scenario.time_spelling))

    past = rows[is_past].copy()
    last_target = scenario.targets[-1]
    is_missing = generator.random(row_count) < scenario.missing_fraction
    past[last_target] = past[last_target].mask(is_missing)
    source_rows = _sample_source_rows(scenario, past, generator)
    source_rows = generator.permutation(source_rows)
    source_rows = _sort_source_rows(source_rows, scenario.order, entity_ids, times)
    return Draw(
        scenario=scenario,
        past=past.iloc[source_rows].reset_index(drop=True),
        future=rows[~is_past].reset_index(drop=True),
        entity_ids=entity_ids[source_rows],
        times=times[source_rows],
        source_rows=source_rows,
        is_placeholder=is_placeholder[source_rows],
        future_entity_ids=entity_ids[~is_past],
        entity_names=entity_names,
    )


def _sample_entities_and_times(
    scenario: Scenario, is_past: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the entity ID [N] and the time [N] of each row of `is_past` [N]. A new entity's rows are close in time."""
    row_count = len(is_past)
    past_count = int(is_past.sum())
    relative_times = generator.random(row_count)
    if scenario.entities == "recurring":
        entity_count = past_count // (2 * scenario.rows_per_entity)
        entity_ids = generator.integers(entity_count, size=row_count)
    elif scenario.entities == "new":
        entity_count = past_count // scenario.rows_per_entity
        future_ids = entity_count + generator.integers(FUTURE_ROW_COUNT // 2, size=row_count)
        past_ids = generator.integers(entity_count, size=row_count)
        entity_ids = np.where(is_past, past_ids, future_ids)
        entity_times = generator.random(entity_ids.max() + 1)
        relative_times = 0.9 * entity_times[entity_ids] + 0.1 * relative_times
    else:
        entity_ids = np.arange(row_count)

    start_times = np.where(is_past, 0, 1)
    end_times = np.where(is_past, 1, FUTURE_END)
    times = start_times + (end_times - start_times) * relative_times
    return entity_ids, times


def _sample_rows(
    scenario: Scenario,
    entity_ids: np.ndarray,
    times: np.ndarray,
    is_placeholder: np.ndarray,
    generator: np.random.Generator,
) -> pd.DataFrame:
    """Return the features and the targets for `entity_ids` [N] and `times` [N], with zeros where `is_placeholder`."""
    features = _sample_features(scenario, entity_ids, generator)
    scores = _sample_scores(scenario, features, entity_ids, times, generator)
    measurements = features.measurements.copy()
    measurements[is_placeholder] = 0

    column_prefix = generator.choice(["x", "sensor_", "Wert "])
    rows = pd.DataFrame(measurements.round(3)).add_prefix(column_prefix)
    has_discrete_columns = generator.random() < 0.6
    if has_discrete_columns:
        rows["region"] = REGIONS[features.region_indices]
        rows["model"] = [_format_model_name(index) for index in features.model_indices]
        rows["age"] = features.ages
        rows["model_year"] = features.years

    if scenario.task == "binary":
        positive_fraction = 0.2 if "oversampled" in scenario.copies else 0.5
        threshold = np.quantile(scores, 1 - positive_fraction)
        rows["y"] = np.where(scores > threshold, "late", "paid")
    else:
        rows["y"] = np.round(50 + 10 * scores, 2)
    if scenario.task == "two_targets":
        noise_scale = generator.choice([0.3, 2])
        noise = generator.normal(0, noise_scale, len(rows))
        rows["y2"] = np.round(scores + measurements[:, 3] + noise, 3)
    return rows


def _sample_features(
    scenario: Scenario, entity_ids: np.ndarray, generator: np.random.Generator
) -> _Features:
    """Return the features of the rows that belong to `entity_ids` [N]."""
    row_count = len(entity_ids)
    entity_count = entity_ids.max() + 1
    measurement_count = generator.integers(5, 11)
    entity_means = generator.normal(size=(entity_count, measurement_count))
    noise = generator.normal(0, scenario.entity_noise, (row_count, measurement_count))
    entity_regions = generator.integers(len(REGIONS), size=entity_count)
    model_indices = generator.integers(PRODUCT_MODEL_COUNT, size=row_count)
    entity_ages = generator.integers(18, 80, size=entity_count)
    is_after_birthday = generator.random(row_count) < 0.1
    years = generator.integers(1990, 2020, size=row_count)
    return _Features(
        measurements=entity_means[entity_ids] + noise,
        region_indices=entity_regions[entity_ids],
        model_indices=model_indices,
        ages=entity_ages[entity_ids] + is_after_birthday,
        years=years,
    )


def _sample_scores(
    scenario: Scenario,
    features: _Features,
    entity_ids: np.ndarray,
    times: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Return the latent scores [N] that determine the targets, from `features`, `entity_ids` [N] and `times` [N]."""
    measurements = features.measurements
    angles = scenario.drift * times
    first_term = np.cos(angles) * measurements[:, 0]
    second_term = np.sin(angles) * measurements[:, 1]
    scores = 2 * (first_term + second_term) + np.abs(measurements[:, 2])

    region_effects = generator.normal(0, 0.4, len(REGIONS))
    model_effects = generator.normal(0, 0.2, PRODUCT_MODEL_COUNT)
    scores += region_effects[features.region_indices] + model_effects[features.model_indices]

    age_effects = (features.ages - 50) / 60
    year_effects = (features.years - 2005) / 30
    noise = generator.normal(0, 0.3, len(scores))
    scores += age_effects + year_effects + noise

    if scenario.entities != "none":
        effect_scale = generator.choice([0.7, 1.5])
        entity_effects = generator.normal(0, effect_scale, entity_ids.max() + 1)
        scores += entity_effects[entity_ids]
    return scores


def _sample_source_rows(
    scenario: Scenario, past: pd.DataFrame, generator: np.random.Generator
) -> np.ndarray:
    """Return all row indices of `past`, followed by those of the duplicates that `scenario.copies` adds."""
    row_indices = np.arange(len(past))
    if scenario.copies == "none":
        return row_indices
    if scenario.copies == "duplicates":
        duplicate_indices = generator.choice(row_indices, len(past) // 3)
        return np.append(row_indices, duplicate_indices)

    positive_indices = row_indices[past["y"] == "late"]
    candidate_indices = positive_indices
    if scenario.copies == "few_oversampled":
        candidate_indices = generator.choice(positive_indices, 8, replace=False)
    # This number of duplicates balances the classes.
    duplicate_count = len(past) - 2 * len(positive_indices)
    duplicate_indices = generator.choice(candidate_indices, duplicate_count)
    return np.append(row_indices, duplicate_indices)


def _sort_source_rows(
    source_rows: np.ndarray, order: str, entity_ids: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Sort `source_rows`, which index `entity_ids` and `times`, in the `order` of the scenario."""
    if order == "shuffled":
        return source_rows
    row_times = times[source_rows]
    if order == "time":
        sorted_indices = row_times.argsort(kind="stable")
    else:
        sorted_indices = np.lexsort([row_times, entity_ids[source_rows]])
    return source_rows[sorted_indices]


def _sample_entity_values(
    entity_form: str, entity_count: int, generator: np.random.Generator
) -> np.ndarray:
    """Return `entity_count` distinct identifiers in the format `entity_form`."""
    numbers = generator.choice(np.arange(10_000, 100_000), entity_count, replace=False)
    if entity_form == "integer":
        return numbers
    return np.array([_format_entity(number, entity_form) for number in numbers])


def _format_entity(number: int, entity_form: str) -> str:
    """Return the five-digit `number` as an identifier in the format `entity_form`."""
    if entity_form == "code":
        return f"KX{number}"
    if entity_form == "hash":
        hash_value = number * HASH_MULTIPLIER % 2**44
        return f"c{hash_value:011x}"

    leading_digits, last_digit = divmod(number, 10)
    first_name = FIRST_NAMES[last_digit]
    surname = "".join(SYLLABLES[int(digit)] for digit in str(leading_digits))
    if entity_form == "email":
        return f"{first_name.lower()}.{surname}@example.org"
    return f"{first_name} {surname.title()}"


def _format_model_name(model_index: int) -> str:
    """Return a distinct two-syllable name for `model_index`."""
    second_index, first_index = divmod(model_index, 6)
    return SYLLABLES[first_index] + SYLLABLES[second_index]


def _format_periods(periods: np.ndarray, time_format: str) -> np.ndarray:
    """Return the zero-based `periods` [N] in `time_format`, which is a key of `TIME_FORMATS`."""
    if time_format == "counter":
        return periods + 1
    period_count = periods.max() + 1
    if time_format == "2023-W05":
        week_starts = pd.date_range(START_DATE, periods=period_count, freq="7D")
        period_names = week_starts.strftime("%G-W%V")
    else:
        frequency, pattern = PERIOD_PATTERNS[time_format]
        calendar_periods = pd.period_range(START_DATE, periods=period_count, freq=frequency)
        period_names = calendar_periods.strftime(pattern)
    return period_names.to_numpy()[periods]
