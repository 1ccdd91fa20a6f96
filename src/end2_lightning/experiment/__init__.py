"""The stages of an experiment, one in each module. `end2_lightning.train` calls them in order."""
