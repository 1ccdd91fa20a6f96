"""Errors, diagnostics, seeds and other utilities, which import no other package of end2_lightning."""
