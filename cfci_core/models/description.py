"""What the rest of the program knows about a model, whatever its architecture. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cfci_core.cases.calibration import Calibration
from cfci_core.cases.lesion_classifier import LesionClassifier
from cfci_core.cases.protocol import Protocol
from cfci_core.cases.provenance import ModelInfo


@dataclass(frozen=True)
class AblationTraits:
    """How a model differs from its variants, for ordering and titling the columns of a comparison.

    Attributes:
        family: Equal for the variants of one ablation study.
        components: The optional components that the model has, such as "SCFF".
        settings: A display text for each setting that an ablation can vary.
        sort_key: Orders the variants as the paper's tables do.
    """

    family: object = None
    components: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    sort_key: tuple[object, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A model's identity, input requirements and measured behaviour.

    Attributes:
        info: The identity that each result records.
        protocol: The default preprocessing and postprocessing.
        parameter_count: The number of weights.
        max_missing_scans: How many of the four scans it was trained to do without.
        calibration: None if its confidence was never fitted.
        lesion_classifier: Separates its real lesions from its false ones, if one was fitted.
        training_fingerprints: Those of its training cases. None if they are unknown.
        validation_dice: The mean of its validation Dice over the regions, if it was scored.
        has_scff: Whether it has SCFF gates, whose weights can be shown and occluded.
        ablation: Its place among the variants of its architecture.
    """

    info: ModelInfo
    protocol: Protocol
    parameter_count: int
    max_missing_scans: int = 0
    calibration: Calibration | None = None
    lesion_classifier: LesionClassifier | None = None
    training_fingerprints: tuple[str, ...] | None = None
    validation_dice: float | None = None
    has_scff: bool = False
    ablation: AblationTraits = AblationTraits()
