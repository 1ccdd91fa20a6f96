"""Sweeps: their validation, sweepers and launchers, and the report that aggregates their jobs."""
