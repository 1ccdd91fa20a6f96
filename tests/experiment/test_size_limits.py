"""A run on data that exceeds a documented size limit fails with a hint."""

import numpy as np
import pytest
from helpers import make_loans_table

from end2_lightning.utils import limits


@pytest.mark.parametrize(
    ("quantity_name", "limit", "expected_hint"),
    [
        ("cells", 500, "data=arrays"),
        ("columns", 6, "separator"),
        ("features", 9, "data.drop"),
        ("classes", 1, "target"),
    ],
)
def test_table_above_limit_raises(workspace, monkeypatch, quantity_name, limit, expected_hint):
    _, hint = limits.LIMITS[quantity_name]
    monkeypatch.setitem(limits.LIMITS, quantity_name, (limit, hint))
    make_loans_table(80).to_csv(workspace.directory / "loans.csv", index=False)

    result = workspace.run_command("data=table", "data.path=loans.csv", "data.target=repaid")

    message = result.assert_user_error("limit_exceeded")
    assert "loans.csv" in message
    assert f"{limit} {quantity_name}" in message
    assert expected_hint in message


def test_images_above_pixel_limit_raise(workspace):
    images = np.zeros((4, 600, 600), np.uint8)
    np.savez(workspace.directory / "large.npz", x_train=images, y_train=[0, 1, 0, 1])
    result = workspace.run_command("data=arrays", "data.path=large.npz")
    assert "data.image_size" in result.assert_user_error("limit_exceeded")
