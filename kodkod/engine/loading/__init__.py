"""From a checkpoint and a plan to a model that can run."""
