"""Anatomical location of a mask, from atlases in MNI space."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cfci_core.cases.provenance import Provenance
from cfci_core.geometry import Grid, Point, as_point
from cfci_core.measure.atlas import Atlas, build_lobe_atlas, load_aal_atlas
from cfci_core.measure.statistics import classify_side, compute_right_side_mask
from cfci_core.schema import Schema

_MAX_SAMPLE_COUNT = 40_000
_MIN_PRIMARY_FRACTION, _MIN_SECONDARY_FRACTION, _MAX_SECONDARY_COUNT = 0.25, 0.05, 3
_MIDLINE_MARGIN_MM, _MIN_CROSSING_ML = 5, 1
"""A tumour that only displaces the midline rarely has this volume beyond this margin."""
_ADJECTIVES = {"insula": "insular", "thalamus": "thalamic", "cerebellum": "cerebellar"}
_CEREBRAL_LOBES = ("frontal", "parietal", "temporal", "occipital")


class Location(Schema):
    """The anatomical location of WT, or of one lesion of it."""

    text: str
    """A description such as "left frontal, reaching the insula". Semicolons separate lesions."""
    lobes: dict[str, float]
    """The fraction of the volume in each lobe and deep structure. White matter counts towards its lobe."""
    crosses_midline: bool
    centre_mni: Point
    atlas: str
    regions: dict[str, float]
    """The fraction of the volume in each region of `atlas` that contains at least 1% of it."""


def _join_names(names: Sequence[str]) -> str:
    """Join `names` as "a, b and c", replacing underscores with spaces."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])).replace("_", " ")


def _format_location(lobe_fractions: Mapping[str, float], side: str, crosses_midline: bool) -> str:
    """Return the description for `Location.text`."""
    ranked = sorted(lobe_fractions, key=lobe_fractions.__getitem__, reverse=True)
    primary = [ranked[0], *(name for name in ranked[1:2] if lobe_fractions[name] >= _MIN_PRIMARY_FRACTION)]
    secondary = [
        f"{name} lobe" if name in _CEREBRAL_LOBES else name
        for name in ranked
        if name not in primary and lobe_fractions[name] >= _MIN_SECONDARY_FRACTION
    ]
    parts = [
        f"{'bilateral' if side == 'both' else side} "
        f"{_join_names([_ADJECTIVES.get(name, name) for name in primary])}"
    ]
    parts += [f"reaching the {_join_names(secondary[:_MAX_SECONDARY_COUNT])}"] if secondary else []
    return ", ".join([*parts, *(["crossing the midline"] if crosses_midline else [])])


def locate_mask(mask: NDArray, grid: Grid, provenance: Provenance, atlas: Atlas | None) -> Location | None:
    """Compute the location of `mask` as one lesion.

    Args:
        mask: A non-empty boolean array.
        grid: The grid of `mask`.
        provenance: Supplies the transform to MNI space and the midline.
        atlas: The atlas for `Location.regions`, or None for AAL3.

    Returns:
        None if there is no transform to MNI space.
    """
    if provenance.to_mni is None:
        return None
    voxels = np.argwhere(mask)
    stride = len(voxels) // _MAX_SAMPLE_COUNT + 1
    voxels, atlas = voxels[::stride], atlas or load_aal_atlas()
    mni_points = grid.apply_transform(np.array(provenance.to_mni)).to_world(voxels)
    counts = np.bincount(
        build_lobe_atlas().lookup_region_ids(mni_points), minlength=len(build_lobe_atlas().names) + 1
    )
    lobe_fractions = {
        name: float(round(counts[lobe_id] / max(int(counts[1:].sum()), 1), 4))
        for lobe_id, name in build_lobe_atlas().names.items()
    }
    counts_per_side = [np.count_nonzero(sign * mni_points[:, 0] > _MIDLINE_MARGIN_MM) for sign in (-1, 1)]
    crosses_midline = bool(min(counts_per_side) * stride * grid.voxel_ml >= _MIN_CROSSING_ML)
    right_mask = compute_right_side_mask(grid, provenance.midline)
    side = classify_side(float((mni_points[:, 0] > 0 if right_mask is None else right_mask[mask]).mean()))
    region_counts = Counter(atlas.lookup_region_ids(mni_points).tolist()).most_common()
    return Location(
        text=_format_location(lobe_fractions, side, crosses_midline),
        lobes=lobe_fractions,
        crosses_midline=crosses_midline,
        centre_mni=as_point(mni_points.mean(0).round(1)),
        atlas=atlas.name,
        regions={
            atlas.get_region_name(region_id): round(count / len(mni_points), 4)
            for region_id, count in region_counts
            if region_id and count >= 0.01 * len(mni_points)
        },
    )
