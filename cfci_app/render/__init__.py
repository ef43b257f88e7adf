"""Rendering of slices, 3D scenes and measurements, shared by the window and the report."""
