"""HTML reports with their tables and figures, and the CSV, TensorBoard and W&B loggers."""
