"""Post-training components of a served model: OOD detection, calibration, selective prediction and the verdict."""
