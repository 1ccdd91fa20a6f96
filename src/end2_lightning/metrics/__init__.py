"""Metrics of accuracy, calibration, OOD detection and fidelity to the teacher."""
