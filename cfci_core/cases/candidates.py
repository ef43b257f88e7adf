"""Doubtful findings, which a result offers for review and leaves out of every measurement."""

import base64
import math
import zlib
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from cfci_core.geometry import Box, Grid, Point
from cfci_core.labels import Label
from cfci_core.schema import Schema

_Index = Annotated[int, Field(ge=0, le=1024)]


class Candidate(Schema):
    """A connected component of predicted tumour that is more likely false than real."""

    probability: Annotated[float, Field(ge=0, le=1)]
    """The lesion classifier's probability that it is tumour."""
    volume_ml: float
    enhancing_ml: float
    centre: Point
    """Its voxel nearest to its centroid, in RAS millimetres."""
    start: tuple[_Index, _Index, _Index]
    shape: tuple[_Index, _Index, _Index]
    """With `start`, its bounding box on the result's grid."""
    voxels: str
    """The `Label` values in that box as C-ordered bytes, compressed with zlib and encoded as Base64."""

    @classmethod
    def from_labels(cls, labels: NDArray[np.uint8], box: Box, grid: Grid, probability: float) -> Self:
        """Create a candidate from `labels`, which cover `box` of `grid` and hold no other component."""
        indices = np.argwhere(labels)
        start = [axis_slice.start for axis_slice in box]
        centre_index = indices[np.linalg.norm(indices - indices.mean(0), axis=1).argmin()] + start
        return cls.model_validate(
            {
                "probability": round(probability, 3),
                "volume_ml": round(len(indices) * grid.voxel_ml, 4),
                "enhancing_ml": round(np.count_nonzero(labels == Label.ET.value) * grid.voxel_ml, 4),
                "centre": grid.to_world(centre_index).round(1).tolist(),
                "start": start,
                "shape": labels.shape,
                "voxels": base64.b64encode(zlib.compress(labels.tobytes())).decode(),
            }
        )

    @property
    def box(self) -> Box:
        """Its bounding box on the result's grid."""
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))

    def is_on_grid(self, grid: Grid) -> bool:
        """Return whether `box` lies within `grid` and contains `centre`, unlike after cropping."""
        centre_index = np.rint(grid.to_index(self.centre))
        return all(
            axis_slice.start <= index < axis_slice.stop <= size
            for axis_slice, index, size in zip(self.box, centre_index, grid.shape, strict=True)
        )

    def decode_labels(self) -> NDArray[np.uint8]:
        """Return its `Label` values within `box`, with 0 outside the component."""
        content = zlib.decompressobj().decompress(base64.b64decode(self.voxels), math.prod(self.shape) + 1)
        return np.frombuffer(content, np.uint8).reshape(self.shape)

    @model_validator(mode="after")
    def _check_voxels(self) -> Self:
        try:
            max_label = self.decode_labels().max()
        except zlib.error as error:
            raise ValueError(f"voxels is not a zlib stream: {error}") from error
        if not Label.NCR <= max_label <= Label.ET:
            raise ValueError(f"voxels has the maximum {max_label}, expected a tumour label from 1 to 3")
        return self
