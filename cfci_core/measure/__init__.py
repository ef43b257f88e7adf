"""Volumes, lesions, confidence estimates and scores against a reference. This package needs no torch."""
