"""Simulated resection cavities, which supervise the cavity channel in untreated cases.

Shapes are approximate signed distance fields in mm, positive inside. All functions modify the patch in
place on its device, and copy no value to the host.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cfci_core.modality import CHANNELS, Modality
from cfci_core.tensors import to_tensor_like
from cfci_core.train import lesions
from cfci_core.train.augment import (
    blur_volume,
    sample_linear_transform,
    sample_smooth_noise,
    sample_white_noise,
)
from cfci_core.train.targets import Masks

_T1CE, _FLAIR = CHANNELS.index(Modality.T1CE), CHANNELS.index(Modality.FLAIR)
_NODULAR_MM = 1.8
"""Enhancement along a cavity's wall is ET from this thickness on. Thinner is reactive, as in BraTS 2024."""


@dataclass(frozen=True, eq=False)
class SurgicalSite:
    """A cavity's position. Points are (3,) voxel coordinates in the patch, and may lie outside it.

    Attributes:
        centre: A point in the tumour, or in healthy brain.
        entry: The nearest point of the brain's surface, where the surgical corridor ends.
        csf_levels: The z-score of CSF in each of `CHANNELS`.
    """

    centre: NDArray
    entry: NDArray
    csf_levels: NDArray


def _compute_offsets(reference: Tensor, origin: NDArray) -> Tensor:
    """Return (x, y, z, 3): the position of each voxel of `reference` relative to `origin`."""
    axes = [
        torch.arange(size, device=reference.device) - start
        for size, start in zip(reference.shape, origin.tolist(), strict=True)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).float()


def _create_ellipsoid(reference: Tensor, centre: NDArray, radius_mm: float, generator: Generator) -> Tensor:
    """Return the distance field of a randomly rotated and stretched ball."""
    axes = sample_linear_transform(generator, 180, 0) * generator.uniform(0.7, 1.4, 3)
    return radius_mm - (_compute_offsets(reference, centre) @ to_tensor_like(reference, axes)).norm(dim=-1)


def _create_corridor(reference: Tensor, site: SurgicalSite, radius_mm: float) -> Tensor:
    """Return the distance field of a cylinder from the site's centre out through its entry point."""
    direction = site.entry - site.centre
    length = float(np.linalg.norm(direction)) + 1e-3
    offsets, axis = _compute_offsets(reference, site.centre), to_tensor_like(reference, direction / length)
    axial_offset = (offsets @ axis).clamp_(0, length + 5)
    return radius_mm - offsets.sub_(axial_offset[..., None] * axis).norm(dim=-1)


def _create_envelope(mask: Tensor, level: float) -> Tensor:
    """Return the distance field of the surface where the smoothed `mask` equals `level`."""
    return 3 * (torch.logit(lesions.smooth_mask(mask), 1e-3) - float(np.log(level / (1 - level))))


def _to_levels(image: Tensor, t1: float, t1ce: float, t2: float, flair: float) -> Tensor:
    """Return one value per modality, shaped (CHANNELS, 1, 1, 1)."""
    levels = {Modality.T1: t1, Modality.T1CE: t1ce, Modality.T2: t2, Modality.FLAIR: flair}
    return to_tensor_like(image, [levels[modality] for modality in CHANNELS]).view(-1, 1, 1, 1)


def _create_content(
    image: Tensor, distance: Tensor, site: SurgicalSite, age: str, generator: Generator
) -> Tensor:
    """Return (CHANNELS, x, y, z) intensities of a cavity's content.

    Args:
        image: The patch, which gives the shape and the device.
        distance: The cavity's distance field.
        site: Gives the intensities of CSF.
        age: `"late"` is CSF. `"subacute"` is fluid rich in protein, which FLAIR does not suppress.
            `"early"` is bloody fluid, with clots and perhaps air.
        generator: The patch's random generator.
    """
    uniform = generator.uniform
    csf = dict(zip(CHANNELS, site.csf_levels.tolist(), strict=True))
    darkness, flair = {
        "late": (uniform(0.75, 1.15), csf[Modality.FLAIR] * uniform(0.5, 1.3)),
        "subacute": (uniform(0.35, 1), uniform(csf[Modality.FLAIR] / 2, 4.5)),
        "early": (uniform(-0.4, 0.6), uniform(0, 6)),
    }[age]
    t1ce = csf[Modality.T1CE] * darkness + uniform(-0.4, 0.2)
    levels = _to_levels(
        image, csf[Modality.T1] * darkness, t1ce, csf[Modality.T2] * uniform(0.75, 1.25), flair
    )
    texture = sample_smooth_noise(distance, int(generator.integers(3, 12)), generator)
    content = levels + texture * to_tensor_like(image, generator.normal(0, 0.2, len(image))).view(-1, 1, 1, 1)
    if generator.random() < (0.7 if age == "early" else 0.25):  # clots or debris, mostly along the wall
        field = sample_smooth_noise(distance, int(generator.integers(4, 12)), generator) - distance / 10
        brightness = uniform(-1, 3.5) if age == "early" else uniform(-2, 0)
        clot = _to_levels(image, brightness, brightness * uniform(0.4, 1), uniform(-2, 1.5), uniform(-1.5, 3))
        content = content.lerp(clot, torch.sigmoid(5 * (field - uniform(0, 0.8))))
    # Air rises to the front of a supine head, and has a flat lower surface.
    if age == "early" and generator.random() < 0.45:
        height = _compute_offsets(distance, site.centre)[..., 1] * int(generator.choice([-1, 1]))
        no_signal = [min(csf[Modality.T1], -2.5) * 1.4, min(csf[Modality.T1CE], -2) * 1.4, -2.3, -3.5]
        content = content.lerp(_to_levels(image, *no_signal), torch.sigmoid(1.5 * (height - uniform(2, 14))))
    return content + blur_volume(sample_white_noise(image, generator), uniform(0.3, 0.7)) * uniform(
        0.05, 0.45
    )


def _add_wall(image: Tensor, masks: Masks, distance: Tensor, age: str, generator: Generator) -> None:
    """Add gliosis, blood products and enhancement to the tissue around a cavity, with their labels."""
    uniform = generator.uniform
    brain = image != 0
    tissue = torch.sigmoid(4 * image[_FLAIR] + 5) * brain[_FLAIR]  # CSF has no wall

    def create_shell(thickness_mm: Tensor, edge_mm: float) -> Tensor:
        return torch.sigmoid((distance + thickness_mm - 0.5) / edge_mm) * tissue

    def draw_thickness(low: float, high: float, cell_size: int) -> Tensor:
        return uniform(low, high) * (1 + sample_smooth_noise(distance, cell_size, generator)).clamp(min=0)

    if generator.random() < 0.7:
        gliosis = create_shell(draw_thickness(1.5, 6, 14), uniform(0.4, 1.2))
        signal = uniform(1.3, 3.2)
        levels = _to_levels(image, uniform(-1, 0), uniform(-0.8, 0), signal * uniform(0.4, 0.9), signal)
        image.lerp_(levels + 0.3 * image, gliosis * (1 - masks.whole) * brain)
        masks.whole.clamp_(min=(gliosis > 0.5).float())
    if age == "early" and generator.random() < 0.7:  # methaemoglobin is bright without contrast agent too
        signal = uniform(1.5, 4.5)
        levels = _to_levels(image, signal, signal * uniform(0.3, 1), uniform(-2, 2), uniform(0, 4))
        image.lerp_(levels, create_shell(draw_thickness(1, 2.5, 8), 0.5) * (1 - masks.enhancing) * brain)
    elif generator.random() < 0.25:  # haemosiderin is dark on T2
        image += (
            _to_levels(image, 0, 0, -uniform(1, 3), -uniform(0, 2))
            * create_shell(draw_thickness(0.5, 1.5, 8), 0.4)
            * brain
        )
    if generator.random() < (0.35 if age == "late" else 0.65):
        thickness_mm = draw_thickness(0.6, 2.2, int(generator.integers(7, 18)))
        rim = create_shell(thickness_mm, uniform(0.3, 0.6))
        image[_T1CE] += uniform(1.8, 4.5) * rim * (1 - masks.enhancing) * brain[_T1CE]
        nodular = ((rim > 0.5) & (thickness_mm > _NODULAR_MM)).float()
        for mask in (masks.enhancing, masks.core, masks.whole):
            mask.clamp_(min=nodular)


def _carve_cavity(
    image: Tensor, masks: Masks, distance: Tensor, site: SurgicalSite, age: str, generator: Generator
) -> None:
    """Roughen the distance field, and replace the brain inside it with a labelled cavity."""
    for cell_size, amplitude_mm in ((14, 3.5), (5, 1.6)):
        distance = distance + generator.uniform(0.1, 1) * amplitude_mm * sample_smooth_noise(
            distance, cell_size, generator
        )
    _add_wall(image, masks, distance, age, generator)
    brain = image != 0
    partial_volume = torch.sigmoid(distance / generator.uniform(0.25, 0.8))
    image.lerp_(_create_content(image, distance, site, age, generator), partial_volume * brain)
    masks.cavity.clamp_(min=((distance > 0) & brain.any(0)).float())
    for mask in (masks.enhancing, masks.core, masks.whole):
        mask.mul_(1 - masks.cavity)


def _draw_age(generator: Generator) -> str:
    return str(generator.choice(["late", "subacute", "early"], p=[0.45, 0.25, 0.3]))


def resect_core(image: Tensor, masks: Masks, site: SurgicalSite, generator: Generator) -> None:
    """Replace an enhancing tumour's core with a cavity, sometimes leaving a residual nodule.

    Args:
        image: (CHANNELS, x, y, z) z-scores, 0 outside the brain.
        masks: The patch's labels. What the cavity leaves of the core becomes edema, except the nodule.
        site: Its centre lies in the core.
        generator: The patch's random generator.
    """
    distance = _create_envelope(masks.core, generator.uniform(0.25, 0.7))
    if generator.random() < 0.7:
        distance = distance.maximum(_create_corridor(distance, site, generator.uniform(1, 10)))
    removed = masks.core.clone()
    if generator.random() < 0.45:
        centre = site.centre + generator.normal(0, 9, 3)
        nodule = _create_ellipsoid(distance, centre, generator.uniform(5, 14), generator)
        distance = distance.minimum(-nodule)
        removed *= nodule < 0
        untouched = torch.sigmoid(nodule)
    else:
        untouched = torch.zeros_like(distance)
    treated = image.clone()
    lesions.fade_enhancement(treated, masks.core, generator.uniform(0, 0.08))
    lesions.blend_core(treated, masks.core, masks.whole, generator.uniform(0.5, 0.9))
    image.lerp_(treated, (1 - untouched) * (image != 0))
    masks.enhancing.mul_(1 - removed)
    masks.core.mul_(1 - removed)
    _carve_cavity(image, masks, distance, site, _draw_age(generator), generator)


def resect_near_tumour(image: Tensor, masks: Masks, site: SurgicalSite, generator: Generator) -> None:
    """Add a cavity between the site and the brain's surface, and leave the rest of the tumour as it is.

    This simulates a partial resection or a recurrence; at a site in healthy brain, for a complete resection.
    Tumour never encloses the cavity, which distinguishes it from a cyst. The arguments are `resect_core`'s.
    """
    radius_mm = generator.uniform(7, 23)
    centre = site.centre + (site.entry - site.centre) * generator.uniform(0.3, 0.9)
    distance = _create_ellipsoid(masks.cavity, centre, radius_mm, generator)
    outer_site = SurgicalSite(centre, site.entry, site.csf_levels)
    distance = distance.maximum(
        _create_corridor(distance, outer_site, radius_mm * generator.uniform(0.2, 0.8))
    )
    _carve_cavity(image, masks, distance, outer_site, _draw_age(generator), generator)


def liquefy_necrosis(image: Tensor, masks: Masks, csf_levels: NDArray, generator: Generator) -> None:
    """Turn the necrosis inside an enhancing ring into a cyst. Its labels stay, so it is not a cavity."""
    necrosis = masks.core - masks.enhancing
    interior = torch.sigmoid(12 * (lesions.smooth_mask(masks.core) - 0.6))
    site = SurgicalSite(np.zeros(3), np.zeros(3), csf_levels)
    age = "late" if generator.random() < 0.5 else "subacute"
    content = _create_content(image, 20 * interior, site, age, generator)
    image.lerp_(content, blur_volume(necrosis, 0.6) * interior * (image != 0))
