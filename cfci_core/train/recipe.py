"""The settings of a training run, read from TOML."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from cfci_core.bundled import RECIPES_DIRECTORY
from cfci_core.cases.protocol import Protocol
from cfci_core.errors import CfciError, format_validation_error
from cfci_core.network.config import PRESETS, AuxiliaryConfig, NetworkConfig
from cfci_core.schema import Schema

Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveInt = Annotated[int, Field(gt=0)]


class Budget(Schema):
    """The length of a run. The schedule ends at the first limit that is reached; 0 disables a limit."""

    steps: Annotated[int, Field(ge=0)] = 0
    epochs: NonNegativeFloat = 0
    """The number of patches per training case."""
    minutes: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _check_has_limit(self) -> Self:
        if not (self.steps or self.epochs or self.minutes):
            raise ValueError("steps, epochs and minutes are all 0; expected at least one limit")
        return self


class Sampling(Schema):
    """The size of patches and batches, and the cases and positions that patches are drawn from."""

    patch: Annotated[int, Field(ge=32, multiple_of=16)] = 64
    """Side length in voxels of 1 mm."""
    batch: PositiveInt = 4
    """Patches per step and process."""
    near_tumour: Fraction = 0.6
    """The fraction of patches that are centred near a tumour voxel."""
    low_grade_repeats: PositiveInt = 1
    """How often an epoch contains each case whose core barely enhances. Such cases are rare and hard."""
    whole_tumour_share: Fraction = 0.4
    """The fraction of patches from cases labelled with WT alone, if there are other cases too.

    They are interleaved evenly, so that every batch also supervises TC and ET.
    """
    tumour_free_fraction: Fraction = 0.05
    """The fraction of patches from cases with an empty reference, if there are any."""
    near_hyperintensity: Fraction = 0
    """Of the patches that are not centred on a tumour, the fraction centred on bright FLAIR outside it."""
    renormalise: bool = False
    """Z-score each patch again, as the authors do."""


class Augmentation(Schema):
    """Augmentation settings. Unless stated otherwise, a `Fraction` is a probability per patch."""

    flip: bool = True
    warp: Fraction = 0
    degrees: NonNegativeFloat = 30
    zoom: Annotated[float, Field(ge=0, lt=1)] = 0.2
    bend: NonNegativeFloat = 0
    """The maximum standard deviation, in mm, of the smooth deformation of a warped patch."""
    elastic: Fraction = 0
    """MONAI's fine elastic deformation, as the authors use it."""
    intensity: Fraction = 0.1
    """The maximum change of each scan's intensity scale and offset."""
    gamma: Fraction = 0
    bias_field: Fraction = 0
    bias_strength: NonNegativeFloat = 0.05
    """The maximum standard deviation of a bias field's logarithm."""
    blur: Fraction = 0
    noise: Fraction = 0
    thick_slices: Fraction = 0
    coarse_scans: Fraction = 0
    """Thick slices that were also rotated and resampled, which blurs them along every axis."""
    misalign: Fraction = 0
    scalp: Fraction = 0
    missing_scan: Fraction = 0
    """One random scan is dropped."""
    missing_t2: Fraction = 0
    """T2 is dropped, as in many routine studies."""
    missing_scans: Fraction = 0
    """Two or three scans are dropped, never FLAIR. Twice as probable in cases labelled with WT alone."""
    bright_cortex: Fraction = 0
    white_matter_disease: Fraction = 0
    """This and `bright_cortex` brighten FLAIR outside the tumour."""
    cyst: Fraction = 0
    """In cases labelled with WT alone, the tumour's centre becomes fluid, which is dark on FLAIR."""
    tumour_contrast: Fraction = 0
    """The tumour's intensities are scaled. Twice as probable in cases whose core barely enhances."""
    faint_enhancement: Fraction = 0
    """Enhancement is reduced, but remains visible on T1ce relative to T1."""
    no_enhancement: Fraction = 0
    """Enhancement and the ET label are removed, so that the patch resembles a low-grade glioma."""
    resection: Fraction = 0
    """A resection cavity is simulated. Its label supervises only a network with a `cavity` output."""
    cystic_necrosis: Fraction = 0
    """The necrosis inside an enhancing ring becomes fluid, and keeps its label."""
    small_lesions: Fraction = 0
    """Up to three other patients' tumours are shrunk to under 8 mL and pasted into solid brain."""


class Optimiser(Schema):
    """The optimiser, its learning-rate schedule, and weight averaging."""

    kind: Literal["adam", "adamw", "muon"] = "adamw"
    rate: Annotated[float, Field(gt=0)] = 2e-3
    final_rate: NonNegativeFloat = 0
    weight_decay: NonNegativeFloat = 0.01
    warm_up: Fraction = 0.03
    """The fraction of the run during which the learning rate rises to `rate`."""
    flat: Fraction = 0
    """The fraction of the run during which it then stays constant, before it decays to `final_rate`."""
    decay: Literal["linear", "cosine"] = "linear"
    clip: NonNegativeFloat = 0
    """The maximum gradient norm. 0 disables clipping."""
    average: Fraction = 0
    """The saved weights are a moving average over about this fraction of the run."""
    fixed_norms: Fraction = 0
    """For this final fraction of the run, BatchNorm uses its running statistics, as it does in inference."""


class Loss(Schema):
    """The loss function and its deep supervision."""

    kind: Literal["dice", "dice+ce", "dice+bce"] = "dice+bce"
    heads: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (1, 0.3, 0.2, 0.1)
    """Weights of the full-size head and the three supervision heads, finest first."""
    per_patch: Fraction = 0
    """In `dice+bce`, the weight of the per-patch Dice, in which small and large tumours count equally.

    The remaining weight goes to the Dice of the whole batch.
    """
    recall: NonNegativeFloat = 0
    """In `dice+bce`, the weight of a term that penalises missed regions, whatever their size."""
    upsample_heads: bool = False
    """Upsample the coarse heads to full size, as the authors do, instead of downsampling the labels."""


class BaseRecipe(Schema):
    """The settings that the recipes of all networks have in common."""

    description: str = ""
    credit: str = ""
    """The attribution of the training data, which is stored in the model's card."""
    seed: Annotated[int, Field(ge=0)] = 0
    budget: Budget
    optimiser: Optimiser = Optimiser()


class AuxiliaryRecipe(BaseRecipe):
    """The recipe of an auxiliary network."""

    network: AuxiliaryConfig
    patch: Annotated[int, Field(ge=32, multiple_of=16)]
    batch: PositiveInt


class Recipe(BaseRecipe):
    """The recipe of a CFCI-Net."""

    calibrate: bool = True
    """Calibrate the model's confidence on the validation cases, if there are ten or more."""
    score_missing_scans: bool = False
    """Also score the model on each supported subset of the scans, for its card."""
    keep_start: Fraction = 0
    """In fine-tuning, the fraction by which the saved weights are interpolated towards the initial ones."""
    widen: dict[Literal["widths", "heads", "cavity"], Any] = {}
    """In fine-tuning, these keys of the starting model's network are changed, and its weights widened."""
    network: NetworkConfig
    protocol: Protocol = Protocol()
    sampling: Sampling = Sampling()
    augmentation: Augmentation = Augmentation()
    loss: Loss = Loss()

    @field_validator("network", mode="before")
    @classmethod
    def _expand_preset(cls, value: Any) -> Any:
        if not isinstance(value, dict) or "preset" not in value:
            return value
        overrides = dict(value)
        if (name := str(overrides.pop("preset"))) not in PRESETS:
            raise ValueError(f"preset is {name!r}; choose from {', '.join(PRESETS)}")
        return PRESETS[name].model_dump() | overrides

    @model_validator(mode="after")
    def _check_input_size(self) -> Self:
        side = self.network.fixed_input_size
        if side and not side == self.sampling.patch == self.protocol.window:
            raise ValueError(
                f"network.token_grid = {self.network.token_grid} takes only inputs of side {side}: "
                f"set sampling.patch and protocol.window to it, or token_grid to 0"
            )
        return self

    def with_overrides(self, overrides: dict[str, Any]) -> "Recipe":
        """Return a copy with `overrides` applied, which are nested by table as in the TOML file.

        Raises:
            CfciError: The resulting recipe is not valid.
        """
        return _validate_recipe(_merge_tables(self.model_dump(), overrides), "The recipe", Recipe)


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`.

    Tables are merged key by key, except that a budget or a table with a preset replaces the old table.
    """
    merged = base | overrides
    for key, table in overrides.items():
        are_tables = isinstance(table, dict) and isinstance(base.get(key), dict)
        if are_tables and key != "budget" and "preset" not in table:
            merged[key] = base[key] | table
    return merged


def _validate_recipe[RecipeT: BaseRecipe](
    values: dict[str, Any], description: str, recipe_class: type[RecipeT]
) -> RecipeT:
    try:
        return recipe_class.model_validate(values)
    except ValidationError as error:
        raise CfciError(f"{description} is not valid: {format_validation_error(error)}") from error


def _read_recipe_file(path: Path) -> dict[str, Any]:
    """Return the values in the TOML file `path`, merged over those of the recipe that its `base` names."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CfciError(f"Cannot read the recipe {path}: {error}") from error
    if "base" in values:
        return _merge_tables(_read_recipe_file(_locate_bundled_recipe(str(values.pop("base")))), values)
    return values


def _locate_bundled_recipe(name: str) -> Path:
    paths_by_name = {path.stem: path for path in sorted(RECIPES_DIRECTORY.glob("*.toml"))}
    if name not in paths_by_name:
        raise CfciError(f"There is no recipe {name!r}. The bundled ones are: {', '.join(paths_by_name)}")
    return paths_by_name[name]


def load_recipe(name_or_path: str | Path, settings: Iterable[str] = ()) -> Recipe:
    """Load the recipe of a CFCI-Net.

    Args:
        name_or_path: The name of a bundled recipe, or a TOML file.
        settings: TOML lines that override the file's values, such as `network.scff = false`. The last line
            for a key takes precedence.

    Raises:
        CfciError: The recipe cannot be read or is not valid.
    """
    return _load_recipe_as(name_or_path, settings, Recipe)


def load_auxiliary_recipe(name_or_path: str | Path, settings: Iterable[str] = ()) -> AuxiliaryRecipe:
    """Load the recipe of an auxiliary network. The arguments and errors are those of `load_recipe`."""
    return _load_recipe_as(name_or_path, settings, AuxiliaryRecipe)


def _load_recipe_as[RecipeT: BaseRecipe](
    name_or_path: str | Path, settings: Iterable[str], recipe_class: type[RecipeT]
) -> RecipeT:
    path = Path(name_or_path)
    values = _read_recipe_file(
        path if path.suffix or path.is_file() else _locate_bundled_recipe(str(name_or_path))
    )
    lines_by_key = {line.partition("=")[0].strip(): line for line in settings}
    try:
        overrides = tomllib.loads("\n".join(lines_by_key.values()))
    except tomllib.TOMLDecodeError as error:
        raise CfciError(f'A setting must be KEY=VALUE, with text in "quotes": {error}') from error
    return _validate_recipe(_merge_tables(values, overrides), f"The recipe {name_or_path}", recipe_class)
