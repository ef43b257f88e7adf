"""Slice views painted by Qt, the 3D view rendered by VTK, and their layouts."""
