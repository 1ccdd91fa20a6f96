"""Test whether a grouping of rows is statistically associated with other columns."""

import numpy as np
import pandas as pd

#: The family-wise significance level of `has_association`.
SIGNIFICANCE_LEVEL = 0.01


def has_association(
    groups: np.ndarray, columns: list[np.ndarray], comparison_count: int = 1
) -> bool:
    """Return whether any of `columns` is distributed differently between `groups`.

    A float column gets a Kruskal-Wallis test, and any other a test of independence. The significance level has a
    Bonferroni correction for `comparison_count * len(columns)` tests.

    Args:
        groups: The group [N] of each row.
        columns: The columns to test, each [N]. Missing values are ignored.
        comparison_count: The number of groupings that the caller tests.

    >>> is_late = np.arange(100) % 10 == 0
    >>> has_association(is_late, [np.arange(100) % 5])
    True
    >>> has_association(is_late, [np.arange(100) % 3])
    False
    """
    test_count = comparison_count * len(columns)
    for values in columns:
        p_value = _compute_p_value(groups, values)
        if p_value < SIGNIFICANCE_LEVEL / test_count:
            return True
    return False


def _compute_p_value(groups: np.ndarray, values: np.ndarray) -> float:
    """Return the p-value of the hypothesis that `values` [N] are independent of `groups` [N]."""
    from scipy import stats  # slow to import, and serving does not need it

    is_present = ~pd.isna(values)
    groups = groups[is_present]
    values = values[is_present]
    unique_groups = pd.unique(groups)
    if len(unique_groups) < 2 or len(pd.unique(values)) < 2:
        return 1.0

    if values.dtype.kind == "f":
        samples = [values[groups == group] for group in unique_groups]
        return stats.kruskal(*samples).pvalue

    group_codes, _ = pd.factorize(groups)
    value_codes, _ = pd.factorize(values)
    counts = stats.contingency.crosstab(group_codes, value_codes).count
    # With small counts, each of these tests has false positives that the other does not.
    pearson_test = stats.chi2_contingency(counts, lambda_="pearson")
    likelihood_ratio_test = stats.chi2_contingency(counts, lambda_="log-likelihood")
    return max(pearson_test.pvalue, likelihood_ratio_test.pvalue)
