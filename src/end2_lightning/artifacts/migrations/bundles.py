"""Convert a bundle.json of formats 1 to 4 to format 5."""

from typing import Any

from end2_lightning.artifacts.migrations.readers import add_reader_defaults, pop_reader_spec
from end2_lightning.registry import PACKAGE, TARGET

# Format 1 names components by their import paths in the first release.
FORMAT_1_TARGETS = {
    f"{PACKAGE}.nets.vgg.VGG16": "vgg16",
    f"{PACKAGE}.methods.prior_network.PriorNetwork": "prior_network",
    f"{PACKAGE}.nets.mlp.MLP": "mlp",
    f"{PACKAGE}.nets.tabular.Tabular": "tabular",
    f"{PACKAGE}.nets.convnet.ConvNet": "convnet",
    f"{PACKAGE}.nets.resnet.ResNet18": "resnet18",
    f"{PACKAGE}.methods.softmax.Individual": "individual",
    f"{PACKAGE}.methods.softmax.MCDropout": "mc_dropout",
    f"{PACKAGE}.methods.softmax.EnD": "end",
    f"{PACKAGE}.methods.dirichlet.Likelihood": "end2",
    f"{PACKAGE}.methods.dirichlet.Proxy": "end2_proxy",
    f"{PACKAGE}.methods.dirichlet.Matched": "end2_matched",
    f"{PACKAGE}.methods.regression.Individual": "regression/individual",
    f"{PACKAGE}.methods.regression.MCDropout": "regression/mc_dropout",
    f"{PACKAGE}.methods.regression.EnD": "regression/end",
    f"{PACKAGE}.methods.regression.NormalGamma": "regression/end2",
    f"{PACKAGE}.methods.regression.Matched": "regression/end2_matched",
}
# The values of the keys that an earlier bundle may lack.
ADDED_KEY_DEFAULTS: dict[str, Any] = {
    "promise": None,
    "target_offset": 0.0,
    "miss_costs": [],
    "positive_class": 1,
    "decision": None,
    "reference": None,
    "target_scalings": [],
    "label_format": {},
}


def has_checksum(bundle_format: int) -> bool:
    """Return whether a bundle.json of `bundle_format` stores a checksum."""
    return bundle_format > 1


def migrate_bundle_metadata(stored: dict[str, Any], bundle_format: int) -> dict[str, Any]:
    """Return `stored`, the content of a bundle.json of `bundle_format`, in the current format.

    Raises:
        LookupError, TypeError, ValueError: If `stored` does not conform to `bundle_format`.
    """
    metadata = ADDED_KEY_DEFAULTS | stored
    if bundle_format == 1:
        metadata = _migrate_format_1(metadata)
    if bundle_format <= 2:
        metadata = _migrate_format_2(metadata)
    metadata["reader"] = add_reader_defaults(metadata["reader"])
    return metadata


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    _validate_reader_keys(stored)
    modality = "images" if len(stored["raw_shape"]) == 3 else "rows"
    metadata: dict[str, Any] = {
        "input_kind": modality,
        "scaling_bound": None,
        "class_scores": None,
        "guard": None,
    }
    metadata.update(stored)
    for component in ("net", "method"):
        target = metadata[component][TARGET]
        metadata[component] = metadata[component] | {TARGET: FORMAT_1_TARGETS.get(target, target)}
    return metadata


def _migrate_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(stored)
    columns = metadata.pop("columns")
    modality = "table" if columns else metadata["input_kind"]
    # Once fitted, only `quantile` differs from the other scalings, by its bound.
    scaling = "quantile" if metadata.pop("scaling_bound") else "none"
    metadata["kind"] = {TARGET: f"kind/{modality}", "scaling": scaling}
    metadata["reader"] = pop_reader_spec(metadata, columns)
    return metadata


def _validate_reader_keys(stored: dict[str, Any]) -> None:
    """Raise `ValueError` if a reader's argument has the wrong type. Format 1 has no checksum to detect that."""
    from pydantic import TypeAdapter  # slow to import, and only needed to read a bundle

    TypeAdapter(list[int]).validate_python(stored["raw_shape"], strict=True)
    TypeAdapter(dict | None).validate_python(stored["columns"], strict=True)
    TypeAdapter(bool).validate_python(stored["takes_image_files"], strict=True)
