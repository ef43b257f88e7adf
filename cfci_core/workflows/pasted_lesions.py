"""Small lesions with a known position, pasted into held-out cases, since references hold few real ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from cfci_core.cases.label_maps import LabelMap
from cfci_core.geometry import Volume, resample
from cfci_core.labels import Region, compute_region_mask, contains_subregions
from cfci_core.preprocess.prepare import PreparedCase
from cfci_core.tensors import to_tensor_like
from cfci_core.train.anatomy import measure_anatomy
from cfci_core.train.pasting import Donor, paste_lesion
from cfci_core.train.targets import LABEL_MEMBERSHIP, Masks

_MIN_SEPARATION_MM = 40


def _resample_reference(prepared: PreparedCase, reference: LabelMap) -> NDArray[np.uint8]:
    return resample(Volume(reference.labels, reference.grid), prepared.normalised.grid, nearest=True)


def create_donor(prepared: PreparedCase, reference: LabelMap) -> Donor | None:
    """Return the tumour of a case for pasting, or None unless it has four scans and labelled subregions."""
    has_tumour = compute_region_mask(reference.labels, Region.WT).any()
    if prepared.missing_modalities or not (has_tumour and contains_subregions(reference.regions)):
        return None
    image = prepared.normalised.image
    return Donor(image.cpu().numpy(), _resample_reference(prepared, reference), image.device)


def paste_lesions(
    prepared: PreparedCase, reference: LabelMap, lesions: Sequence[torch.Tensor], generator: Generator
) -> tuple[PreparedCase, list[NDArray[np.bool_]]]:
    """Paste `lesions` into healthy solid brain, at least 40 mm from one another.

    Args:
        prepared: The host case.
        reference: Its labels, which the lesions keep clear of.
        lesions: From `Donor.shrink`. Those for which there is no room are left out.
        generator: Chooses the positions.

    Returns:
        A case whose `normalised` image holds the lesions, and each one's WT mask on the case's own grid.
    """
    normalised, label_map = prepared.normalised, _resample_reference(prepared, reference)
    points = measure_anatomy(normalised.image.cpu().numpy(), label_map, normalised.brain).parenchyma_points
    image = normalised.image.clone()
    target = to_tensor_like(image, LABEL_MEMBERSHIP)[:, torch.from_numpy(label_map).to(image.device).int()]
    whole, masks = Masks(*target).whole, []
    for lesion in lesions:
        if not len(points):
            break
        centre, previous = generator.choice(points), whole.clone()
        paste_lesion(image, target, lesion, centre)
        masks.append(
            resample(Volume((whole > previous).cpu().numpy(), normalised.grid), reference.grid, nearest=True)
        )
        points = points[np.linalg.norm(points - centre, axis=1) > _MIN_SEPARATION_MM]
    return replace(prepared, normalised=replace(normalised, image=image)), masks
