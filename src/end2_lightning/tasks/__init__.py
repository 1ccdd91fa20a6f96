"""The tasks: classification, regression, and their multi-output forms. base.py defines the interface, `Task`."""
