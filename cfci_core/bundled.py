"""Paths of the resource files that ship with the package."""

from importlib.resources import files
from pathlib import Path

# Installation renames `resources` to `cfci_resources`. A clone must also run uninstalled, on GPU hosts.
_CLONE_RESOURCES = Path(__file__).parents[1] / "resources"
RESOURCES_DIRECTORY = (
    _CLONE_RESOURCES if (_CLONE_RESOURCES / "recipes").is_dir() else Path(str(files("cfci_resources")))
)
MODELS_DIRECTORY = RESOURCES_DIRECTORY / "models"
AUXILIARY_NETWORKS_DIRECTORY = RESOURCES_DIRECTORY / "helpers"
RECIPES_DIRECTORY = RESOURCES_DIRECTORY / "recipes"
TEMPLATE_DIRECTORY = RESOURCES_DIRECTORY / "template"
ICONS_DIRECTORY = RESOURCES_DIRECTORY / "icons"
ICON_PATH = RESOURCES_DIRECTORY / "icon.svg"
