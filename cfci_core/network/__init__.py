"""CFCI-Net. Equation numbers refer to the paper. Only `config` and `variants` import without torch."""
