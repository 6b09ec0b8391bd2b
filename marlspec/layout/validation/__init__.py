"""Tensors against a layout, and naming the mistake when they do not fit."""
