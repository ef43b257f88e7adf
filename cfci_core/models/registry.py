"""Lookup of bundled models by name, and of other models by path."""

from collections.abc import Iterable
from pathlib import Path

from cfci_core.bundled import AUXILIARY_NETWORKS_DIRECTORY, MODELS_DIRECTORY
from cfci_core.errors import CfciError
from cfci_core.models.card import read_card
from cfci_core.models.description import ModelDescription

DEFAULT_MODEL_NAME = "default"
MODEL_SUFFIX = ".safetensors"
CHECKPOINT_SUFFIXES = (".pkl", ".pth", ".pt")
"""The file extensions that identify the authors' checkpoint."""
RUN_MODEL_FILE_NAME = f"model{MODEL_SUFFIX}"
"""The name of the model file in the output directory of `cfci train`."""


def list_bundled_models() -> dict[str, Path]:
    """Return the path of each bundled segmentation model by name, the default first."""
    paths = sorted(
        MODELS_DIRECTORY.glob(f"*{MODEL_SUFFIX}"),
        key=lambda path: (path.stem != DEFAULT_MODEL_NAME, path.stem),
    )
    return {path.stem: path for path in paths}


def list_auxiliary_models() -> dict[str, Path]:
    """Return the path of each bundled auxiliary network by name."""
    return {path.stem: path for path in sorted(AUXILIARY_NETWORKS_DIRECTORY.glob(f"*{MODEL_SUFFIX}"))}


def locate_model(name_or_file: str | Path) -> Path:
    """Return the path of one model file.

    Args:
        name_or_file: A bundled model's name (as `str`), a model file, or a training run's directory.

    Raises:
        CfciError: If there is no such model.
    """
    bundled_models = list_bundled_models()
    if isinstance(name_or_file, str) and name_or_file in bundled_models:
        return bundled_models[name_or_file]
    path = Path(name_or_file).absolute()
    path = path / RUN_MODEL_FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise CfciError(
            f"There is no model {str(name_or_file)!r}. Give a file, or one of: {', '.join(bundled_models)}"
        )
    return path


def locate_models(names: Iterable[str | Path]) -> list[Path]:
    """Return the model files for `names` as `locate_model` does, expanding directories of several runs."""
    paths = []
    for name in names:
        run_paths = (
            name not in list_bundled_models()
            and Path(name).is_dir()
            and find_model_files(Path(name).absolute())
        )
        paths += run_paths or [locate_model(name)]
    return paths


def is_authors_checkpoint(path: Path) -> bool:
    """Return whether the extension of `path` identifies it as the authors' checkpoint."""
    return path.suffix.lower() in CHECKPOINT_SUFFIXES


def find_model_files(directory: Path) -> list[Path]:
    """Return the model files and finished runs in `directory`, such as the output of `cfci ablate`."""
    return sorted([*directory.glob(f"[!.]*{MODEL_SUFFIX}"), *directory.glob(f"*/{RUN_MODEL_FILE_NAME}")])


def try_read_description(model_path: Path) -> ModelDescription | None:
    """Return the description of the model file `model_path`, without importing torch.

    Returns:
        None for the authors' checkpoint, and for a corrupt file, whose error is reported on loading.
    """
    try:
        return None if is_authors_checkpoint(model_path) else read_card(model_path).describe()
    except CfciError:
        return None


def read_model_name(model_path: Path) -> str:
    """Return the name in the card of `model_path`, or the file's stem if it has no readable card."""
    description = try_read_description(model_path)
    return description.info.name if description else model_path.stem
