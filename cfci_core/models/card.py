"""Model cards: the metadata stored in each model file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator, model_validator
from safetensors import SafetensorError, safe_open

from cfci_core.cases.calibration import Calibration
from cfci_core.cases.lesion_classifier import LesionClassifier
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.provenance import ModelInfo
from cfci_core.errors import CfciError, format_validation_error
from cfci_core.labels import Region
from cfci_core.modality import CHANNELS, Modality
from cfci_core.models.description import AblationTraits, ModelDescription
from cfci_core.network.config import AuxiliaryConfig, NetworkConfig
from cfci_core.schema import Schema

FORMAT = 3
UNTREATED_SCOPE = "untreated adult glioma"
POST_TREATMENT_SCOPE = "adult glioma, before and after surgery"


class TrainingMetadata(Schema):
    """How a model was trained."""

    cases: int
    steps: int
    minutes: float
    hardware: str
    recipe: dict[str, Any]
    started_from: str | None = None
    credit: str = ""
    fingerprints: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{427}=$")], ...] = ()
    """The fingerprint of every training case, including those of the model it was fine-tuned from."""


class Estimate(Schema):
    """A mean over `cases` cases, with its 95% bootstrap interval from `low` to `high`."""

    mean: float
    low: float
    high: float
    cases: int


class ValidationScores(Schema):
    """Scores measured on held-out patients."""

    dice: dict[Region, Estimate]
    """Mean Dice by region. ET's covers only the patients whose reference has ET."""
    false_et_ml: float | None = None
    """The mean predicted ET volume over the patients whose reference has none."""
    dice_without: dict[str, dict[Region, float]] = {}
    """Mean Dice by the omitted scans, such as `T1+T2`, and by region."""
    clinical_dice: Estimate | None = None
    """WT Dice over the clinical cases, if there were also curated ones. The other fields then cover those."""
    note: str = ""


class BaseCard(Schema):
    """The fields common to the model cards of all networks."""

    format: Literal[1, 2, 3] = 3
    name: str
    description: str = ""
    parameters: int
    training: TrainingMetadata | None = None
    weights_sha256: str = ""


class CheckThresholds(Schema):
    """Thresholds of the input checks, fitted on valid cases. Each field is named after its metric."""

    same_head: tuple[float, float, float]
    """The logistic regression weights of the two similarity features of a pair of scans, then the bias."""
    saturation: float
    shading: float
    brain_size: Annotated[tuple[tuple[float, float], ...], Field(min_length=3, max_length=3)]
    """The minimum and maximum along each axis."""

    def compute_same_head_logit(self, similarity: Iterable[float]) -> float:
        """Return the logit that two scans show the same head, given their two `similarity` features."""
        return sum(weight * value for weight, value in zip(self.same_head, (*similarity, 1), strict=True))


class AuxiliaryCard(BaseCard):
    """The model card of an auxiliary network, which preprocesses or checks scans."""

    network: AuxiliaryConfig
    norms: CheckThresholds | None = None


class ModelCard(BaseCard):
    """The model card of a CFCI-Net."""

    scope: str = UNTREATED_SCOPE
    """The population that the model was trained for."""
    network: NetworkConfig
    channels: tuple[Modality, Modality, Modality, Modality] = CHANNELS
    protocol: Protocol
    most_missing_scans: Annotated[int, Field(ge=0, le=3)] = 0
    """The maximum number of missing scans that the model was trained to handle."""
    calibration: Calibration | None = None
    lesion_classifier: LesionClassifier | None = None
    """If there is one, it decides which lesions stay, in place of `protocol.min_certainty`."""
    scores: ValidationScores | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format(cls, values: Any) -> Any:
        """Convert an earlier format. Format 1 had a boolean `handles_missing_scan`; 3 only adds keys."""
        if not isinstance(values, dict) or values.get("format") not in (1, 2):
            return values
        upgraded = values | {"format": FORMAT}
        if values["format"] == 1:
            upgraded["most_missing_scans"] = int(bool(upgraded.pop("handles_missing_scan", False)))
        return upgraded

    @field_validator("channels")
    @classmethod
    def _check_channel_order(cls, channels: tuple[Modality, ...]) -> tuple[Modality, ...]:
        if channels != CHANNELS:
            raise ValueError(f"expected the order {', '.join(CHANNELS)}, got {', '.join(channels)}")
        return channels

    @property
    def provenance(self) -> str:
        """A summary of size and training that distinguishes the compact models from the authors'."""
        size = f"{self.network.blocks} preset, {self.parameters / 1e6:.2f} M parameters"
        if self.training is None:
            return f"{size}, imported from a checkpoint in the authors' layout"
        parent = self.training.started_from
        verb = "trained" if parent in (None, self.name) else f"fine-tuned from {parent}"
        return f"{size}, {verb} on {self.training.cases} cases"

    def describe(self) -> ModelDescription:
        """Return the description that everything outside the predictor uses."""
        network, training = self.network, self.training
        validation_dice = [estimate.mean for estimate in self.scores.dice.values()] if self.scores else []
        return ModelDescription(
            info=ModelInfo(
                name=self.name,
                sha256=self.weights_sha256,
                provenance=self.provenance,
                scope=self.scope,
                credit=training.credit if training else "",
                has_cavity_output=network.cavity,
            ),
            protocol=self.protocol,
            parameter_count=self.parameters,
            max_missing_scans=self.most_missing_scans,
            calibration=self.calibration,
            lesion_classifier=self.lesion_classifier,
            training_fingerprints=training.fingerprints if training else None,
            validation_dice=sum(validation_dice) / len(validation_dice) if validation_dice else None,
            has_scff=network.scff,
            ablation=AblationTraits(
                network.widths, network.component_names, network.ablation_settings, network.ablation_sort_key
            ),
        )


def parse_card[CardT: BaseCard](text: str, card_type: type[CardT]) -> CardT:
    """Parse the JSON `text` as a model card of `card_type`.

    Raises:
        CfciError: If `text` is not valid JSON, has a newer format, or fails validation. The message is a
            clause that the caller prefixes with the file name.
    """
    try:
        content = json.loads(text)
        format_version = content.get("format") if isinstance(content, dict) else None
        if isinstance(format_version, int) and format_version > FORMAT:
            raise CfciError(f"it has format {format_version} and needs a newer version of CFCI Viewer")
        return card_type.model_validate(content)
    except ValidationError as error:
        raise CfciError(f"its model card is not valid: {format_validation_error(error)}") from error
    except (ValueError, RecursionError) as error:
        raise CfciError("its model card is not valid JSON") from error


def read_card(path: Path) -> ModelCard:
    """Read the card of the CFCI-Net model file at `path`, without loading its weights.

    Raises:
        CfciError: If the file is unreadable or has no valid model card.
    """
    return read_card_as(path, ModelCard)


def read_card_as[CardT: BaseCard](path: Path, card_type: type[CardT]) -> CardT:
    """Read a card of `card_type` from the safetensors file at `path`, without loading its weights.

    Raises:
        CfciError: If the file is unreadable or has no valid model card.
    """
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if "card" not in metadata:
            raise CfciError("it has no CFCI model card")
        return parse_card(metadata["card"], card_type)
    except SafetensorError as error:
        raise CfciError(f"Cannot load {path}: it is damaged, or is not a model file") from error
    except (OSError, CfciError) as error:
        raise CfciError(f"Cannot load {path}: {error}") from error
