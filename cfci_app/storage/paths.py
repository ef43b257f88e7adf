"""Paths of the application's files. `CFCI_HOME` moves them all under one directory."""

import os
from pathlib import Path

import platformdirs


def _resolve_directory(name: str, default: Path) -> Path:
    """Return the subdirectory `name` of `CFCI_HOME` if that variable is set, else `default`."""
    return Path(home, name) if (home := os.environ.get("CFCI_HOME")) else default


def get_settings_path() -> Path:
    """Return the path of the preferences file."""
    return _resolve_directory("config", platformdirs.user_config_path("cfci-viewer")) / "settings.json"


def get_work_directory() -> Path:
    """Return the directory of saved work."""
    return _resolve_directory("work", platformdirs.user_data_path("cfci-viewer") / "work")


def get_models_directory() -> Path:
    """Return the directory of the user's fine-tuned models."""
    return _resolve_directory("models", platformdirs.user_data_path("cfci-viewer") / "models")


def get_demo_directory() -> Path:
    """Return the cache directory of the synthetic demo patient."""
    return _resolve_directory("cache", platformdirs.user_cache_path("cfci-viewer")) / "Synthetic_patient"


def get_log_path() -> Path:
    """Return the path of the error log."""
    return _resolve_directory("log", platformdirs.user_log_path("cfci-viewer")) / "viewer.log"
