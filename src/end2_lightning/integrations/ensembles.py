"""Unpack an ensemble of scikit-learn, LightGBM or XGBoost into its members."""

from end2_lightning.data.member_adapters import UnpackedEnsemble
from end2_lightning.integrations.boosters import adapt_booster, unwrap_cv_booster
from end2_lightning.integrations.sklearn_models import extract_members


def unpack_ensemble(ensemble: object) -> UnpackedEnsemble:
    """Return the members of `ensemble`, which is a collection of models or a fitted ensemble estimator."""
    ensemble = unwrap_cv_booster(ensemble)
    ensemble = adapt_booster(ensemble)
    members, transform = extract_members(ensemble)
    adapted_members = [adapt_booster(member) for member in members]
    return UnpackedEnsemble(ensemble, adapted_members, transform)
