"""The parts of a model. A constructor declares weights and cache; a call records the kernels."""
