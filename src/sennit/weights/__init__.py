"""Declaring a model's weights, and filling them from stored tensors."""
