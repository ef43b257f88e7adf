"""Network configurations and presets."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cfci_core.labels import Channel
from cfci_core.schema import Schema

Width = Annotated[int, Field(gt=0, le=512, multiple_of=2)]
LayerCount = Annotated[int, Field(ge=1, le=64)]
Pairing = Literal["t1+t2", "t1+t1ce", "t1+flair"]


class NetworkConfig(Schema):
    """The architecture of any CFCI-Net preset or ablation. The defaults are the published network."""

    widths: tuple[Width, Width, Width, Width] = (12, 24, 48, 96)
    """Channel counts of one modality's encoder at levels 0 to 3. The decoder is twice as wide."""
    blocks: Literal["paper", "compact"] = "paper"
    """`compact` starts at half resolution and uses dense convolutions with BatchNorm."""
    encoders: Literal[1, 4] = 4
    """A single encoder reads all four scans at twice the width, which preserves the network's size."""
    skip_levels: Literal[3, 4] = 3
    """The number of deepest levels that have a skip connection to the decoder. Figure 1 shows four."""

    scff: bool = True
    pairing: Pairing = "t1+t2"
    """The scan that SCFF pairs with T1. The other two scans form the second pair."""
    scff_kernel: Literal["fixed", "adaptive"] = "fixed"
    """The channel convolution's kernel size: 3 as in the authors' code, or from the width as in eq. 4."""
    scff_norm: Literal["group", "batch"] = "group"
    """GroupNorm as in the authors' code, or BatchNorm as in eq. 9."""
    scff_convs: Literal[1, 2] = 2

    mfc: bool = True
    mfi: bool = True
    l1: LayerCount = 4
    l2: LayerCount = 4
    heads: Annotated[int, Field(ge=1)] = 8
    alpha: float = 0.3
    """Weight of the Q, K and V carried into an MFI layer (eqs. 16 to 19)."""
    beta: float = 0.7
    """Weight of the Q, K and V that the MFI layer itself projects."""
    token_grid: Annotated[int, Field(ge=0, le=64)] = 16
    """Side length of MFC's position embedding, which fixes the input size. 0: no embedding, any size."""
    dropout: bool = True
    cavity: bool = False
    """Whether the network has an output for the resection cavity."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.encoders == 1 and (self.scff or self.mfi):
            raise ValueError(
                "SCFF and MFI require encoders = 4: with encoders = 1, set scff and mfi to false"
            )
        if self.mfi and self.widths[-1] % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide the last width ({self.widths[-1]})")
        return self

    @property
    def stride(self) -> int:
        """Input voxels per token along an axis. Every side of an input must be a multiple of it."""
        return 8 if self.blocks == "paper" else 16

    @property
    def output_channels(self) -> tuple[Channel, ...]:
        """The channels of the logits, in order. The published network also predicts the background."""
        return (
            *([Channel.BACKGROUND] if self.blocks == "paper" else []),
            Channel.ET,
            Channel.TC,
            Channel.WT,
            *([Channel.CAVITY] if self.cavity else []),
        )

    @property
    def fixed_input_size(self) -> int | None:
        """The only input side length that a network with a position embedding accepts; else None."""
        return self.token_grid * self.stride if self.mfc and self.token_grid else None

    @property
    def component_names(self) -> tuple[str, ...]:
        """The names of the paper's components that this network has."""
        presence = {"4 encoders": self.encoders == 4, "SCFF": self.scff, "MFC": self.mfc, "MFI": self.mfi}
        return tuple(name for name, is_present in presence.items() if is_present)

    @property
    def ablation_sort_key(self) -> tuple[object, ...]:
        """A key that sorts variants of equal widths in the row order of Tables 3 and 4."""
        return self.widths, self.encoders, self.scff, self.mfi, self.mfc

    @property
    def ablation_settings(self) -> dict[str, str]:
        """A display text for each setting that an ablation can vary and that applies to this network."""
        descriptions = {"encoders": "1 encoder" if self.encoders == 1 else "4 encoders"}
        for module in ("scff", "mfc", "mfi"):
            descriptions[module] = module.upper() if getattr(self, module) else f"no {module.upper()}"
        if self.scff:
            descriptions["pairing"] = f"pairs {self.pairing.upper().replace('CE', 'ce')}"
        if self.mfi:
            descriptions["layers"] = f"L1/L2 {self.l1}/{self.l2}"
            descriptions["blend"] = f"α/β {self.alpha:g}/{self.beta:g}"
        return descriptions


class AuxiliaryConfig(Schema):
    """The architecture of an auxiliary network, which reads a single scan."""

    kind: Literal["brain-mask", "scan-type"]
    widths: Annotated[tuple[Width, ...], Field(min_length=2, max_length=6)]
    """Channel count of each level. Every level, including the first, halves the resolution."""
    spacing: Annotated[float, Field(ge=0.5, le=8)]
    """Voxel size of the input, in mm."""

    @property
    def stride(self) -> int:
        """The total downsampling factor, by which every side of a U-Net's input must be divisible."""
        return 2 ** len(self.widths)


PRESETS = {
    "paper": NetworkConfig(),
    "compact": NetworkConfig(
        widths=(8, 16, 32, 48),
        blocks="compact",
        skip_levels=4,
        scff_norm="batch",
        scff_convs=1,
        l1=2,
        l2=2,
        heads=3,
        token_grid=0,
        dropout=False,
    ),
}
