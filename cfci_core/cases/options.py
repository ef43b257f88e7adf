"""Segmentation options. The window imports this module, so it must not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from numpy.typing import NDArray
from pydantic import ValidationError

from cfci_core.cases.protocol import PAPER_PROTOCOL_OVERRIDES, Protocol
from cfci_core.errors import CfciError, format_validation_error
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.schema import Schema

MatrixRow = tuple[float, float, float, float]
Matrix = tuple[MatrixRow, MatrixRow, MatrixRow, MatrixRow]
Transforms = dict[Modality, Matrix]
"""For each scan, a 4×4 matrix from its world coordinates to the anchor scan's, in RAS millimetres."""


class ProtocolName(StrEnum):
    """The choice between the model's default protocol and the paper's test protocol."""

    DEFAULT = "default"
    PAPER = "paper"


class AppliedOptions(Schema):
    """Resolved `Options` as a result records them: all that determines it besides the scans and model."""

    protocol: Protocol
    allow_missing: bool = False
    insist: bool = False
    post_treatment: bool = False
    brain_mask: str | None = None
    """Digest of the brain mask that the user supplied, if any."""
    transforms: Transforms = {}
    """The transforms that the user supplied."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options for one segmentation.

    Args:
        protocol: `"default"` is the model's protocol; `"paper"` is the authors' test protocol.
        flips: Number of mirrored passes to average: 1, 2, 4 or 8. None uses the model card's value.
        allow_missing: Accept any set of scans that includes FLAIR, or all three other modalities.
        insist: Segment even if the scans fail the input checks. The result records a warning.
        post_treatment: Whether the scans follow surgery or other treatment. True favours a resection cavity
            over necrosis, which can change the labels, and omits expected Dice and volume intervals. None is
            True for every visit after a patient's first.
        brain_mask: Skull-strip with this mask instead of the predicted one.
        transforms: 4×4 matrices that align these scans to the anchor scan, instead of registration.
    """

    protocol: ProtocolName | str = ProtocolName.DEFAULT
    flips: int | None = None
    allow_missing: bool = False
    insist: bool = False
    post_treatment: bool | None = None
    brain_mask: Volume | None = None
    transforms: Transforms = field(default_factory=dict)

    def resolve_defaults(self, model_protocol: Protocol, *, possibly_treated: bool = False) -> AppliedOptions:
        """Combine these options with the defaults of a model and a case.

        Args:
            model_protocol: The protocol in the model's card.
            possibly_treated: The case's flag, used if `post_treatment` is None.

        Raises:
            CfciError: If `protocol` or `flips` is invalid.
        """
        if self.protocol not in tuple(ProtocolName):
            raise CfciError(f"protocol is {self.protocol!r}; choose from {', '.join(ProtocolName)}")
        values = model_protocol.model_dump()
        if self.protocol == ProtocolName.PAPER:
            values |= {**PAPER_PROTOCOL_OVERRIDES, "flips": 1, "window": model_protocol.window or 128}
        if self.flips is not None:
            values["flips"] = self.flips
        try:
            protocol = Protocol.model_validate(values)
        except ValidationError as error:
            raise CfciError(format_validation_error(error)) from error
        return AppliedOptions(
            protocol=protocol,
            allow_missing=self.allow_missing,
            insist=self.insist,
            post_treatment=possibly_treated if self.post_treatment is None else self.post_treatment,
            brain_mask=self.brain_mask.compute_digest() if self.brain_mask else None,
            transforms=self.transforms,
        )


def as_matrix(matrix: NDArray) -> Matrix:
    """Convert a 4×4 array to nested tuples rounded to 6 decimals, the form that is stored and compared."""
    x, y, z, w = map(tuple, matrix.round(6).tolist())
    return x, y, z, w


def as_transforms(matrices: Mapping[Modality, NDArray]) -> Transforms:
    """Convert each modality's 4×4 array with `as_matrix`."""
    return {modality: as_matrix(matrix) for modality, matrix in matrices.items()}
