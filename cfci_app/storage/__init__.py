"""Persistent state: saved work and preferences."""
