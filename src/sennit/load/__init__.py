"""From a checkpoint and options to a loaded model."""
