source: synthetic
