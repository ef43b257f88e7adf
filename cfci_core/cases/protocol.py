"""The inference protocol: preprocessing, sliding window, test-time augmentation and postprocessing."""

from typing import Annotated, Literal

from pydantic import Field

from cfci_core.schema import Schema


class Protocol(Schema):
    """The settings that map a case to network inputs, and the network's logits to labels."""

    orientation: Literal["RAS", "LPS"] = "RAS"
    """The voxel order of the network's input, at 1 mm spacing."""
    normalisation: Literal["brain", "padded"] = "brain"
    """`brain` computes z-scores from brain voxels only. `padded` computes them over 240×240×160 voxels
    including the background, as the authors do."""
    window: Annotated[int, Field(ge=0, le=512, multiple_of=16)] = 0
    """Side length of the sliding window in voxels. 0 processes the whole brain in one pass."""
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25
    """Minimum overlap of adjacent windows, as a fraction of their side length."""
    cover: Literal["brain", "volume"] = "brain"
    """`volume` is the authors' pipeline: evenly spaced windows over all 240×240×160 voxels, without nesting
    the regions."""
    flips: Literal[1, 2, 4, 8] = 1
    """Number of mirrored passes to average."""
    min_piece: Annotated[int, Field(ge=0)] = 10
    """In each region, 6-connected components smaller than this many mm³ are removed."""
    min_certainty: Annotated[float, Field(ge=0, le=1)] = 0
    """Components of WT with a lower mean uncalibrated probability are removed, except the largest.
    A model with a lesion classifier uses that instead."""
    min_enhancement: Annotated[float, Field(ge=0)] = 0
    """ET of under 5 mL is relabelled NCR unless T1ce minus T1 is higher in it than in the rest of the tumour
    by this many z-scores."""
    min_et: Annotated[int, Field(ge=0)] = 0
    """ET is relabelled NCR if its total volume is below this many mm³. This also removes small true
    enhancement."""


AUTHORS_PROTOCOL = Protocol(orientation="LPS", normalisation="padded", window=128)
"""The default protocol for the authors' checkpoint."""

PAPER_PROTOCOL_OVERRIDES = {
    "overlap": 0.75,
    "cover": "volume",
    "min_piece": 10,
    "min_et": 300,
    "min_certainty": 0,
    "min_enhancement": 0,
}
"""The fields that `--protocol paper` overrides."""
