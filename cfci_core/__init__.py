"""CFCI-Net's network, inference, measurements and trainer. `cfci_core.api` is the public API."""

__version__ = "0.3.0"
