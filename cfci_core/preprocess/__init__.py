"""Preprocessing of raw scans into network input: checks, registration, brain masking and normalisation."""
