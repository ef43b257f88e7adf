"""Model cards, weight files, the model registry, case fingerprints and device selection.

`card` and `registry` can be imported without torch.
"""
