"""Changing the labels of a result: morphological clean-up, thresholds and propagation of corrections."""
