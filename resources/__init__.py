"""Bundled models, recipes and icons. Installed as `cfci_resources`."""
