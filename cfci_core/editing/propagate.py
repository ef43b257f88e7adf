"""Propagation of a user's corrections through the volume.

A small perceptron is fitted on each call. It predicts an offset to the logits of the current masks. It is
trained on the voxels that the user checked, and weakly regularised towards a zero offset on the others.
"""

from typing import Any

import cc3d
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adamw import adamw

from cfci_core import labels
from cfci_core.cases.case import Case
from cfci_core.cases.result import Result
from cfci_core.editing.voxel_features import VoxelFeatures, blur_gaussian
from cfci_core.errors import CfciError
from cfci_core.geometry import Box, Grid, Volume, compute_bounding_box, merge_boxes, resample
from cfci_core.labels import CHANNEL_LABELS, NESTED_REGIONS, Channel
from cfci_core.measure.lesions import label_components

_CHANNELS = (Channel.ET, Channel.TC, Channel.WT, Channel.CAVITY)
"""The order of stacked masks and logits."""
_MARGIN_MM = 12
_NEIGHBOURHOOD_SIGMA_MM = 8
"""The standard deviation of the blur that selects the voxels near enough to a correction to change."""
_MAX_LOGIT_MAGNITUDE, _MIN_LOGIT_MAGNITUDE = 6.0, 0.2  # of the initial logits
_EDGE_WEIGHT = 0.1
"""The loss weight on an unchanged boundary, since rough corrections ignore errors of a voxel or two."""
_REGULARISATION_WEIGHT = 0.05
_DENSE_CHECKED_FRACTION = 0.04
"""If a smaller fraction of the voxels is checked, as with a scribble, the regularisation is stronger."""
_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE, _HIDDEN_WIDTH = 120, 1024, 0.02, 64
_ADAMW_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "weight_decay": 1.5, "eps": 1e-8}
_ADAMW_OPTIONS |= {"fused": True, "amsgrad": False, "maximize": False}
"""The strong weight decay prevents the perceptron from memorising the checked slices."""
_SEED = 0
_MIN_COMPONENT_ML = 0.02


def propagate(case: Case, result: Result, corrected: ArrayLike, checked: ArrayLike) -> Result:
    """Propagate corrections through the volume, guided by the images. It runs on the CPU.

    Args:
        case: The case that `result` was computed from.
        result: The result before the corrections.
        corrected: `Label` values in the shape of `result.labels`, with the corrections.
        checked: A boolean array of that shape, true at the voxels that the user verified, changed or not.
            These voxels and all changed voxels keep their `corrected` label.

    Returns:
        A corrected copy of `result`, or `result` itself if `corrected` changes no voxel.

    Raises:
        CfciError: `result` was computed from different scans, an array has the wrong shape, or `corrected`
            has a value that is not a label of `result`.

    Example:
        >>> corrected, checked = result.labels.copy(), np.zeros(result.labels.shape, bool)
        >>> corrected[:, :, 80][corrected[:, :, 80] == Label.ET] = Label.NCR
        >>> checked[:, :, 80] = True
        >>> propagated = propagate(case, result, corrected, checked)
    """
    output, is_checked = _validate_inputs(case, result, np.asarray(corrected), np.asarray(checked))
    is_changed = output != result.labels
    if not is_changed.any():
        return result
    box = _find_working_box(result, is_changed)
    original_masks, masks, is_checked = (
        _stack_masks(result.labels[box]),
        _stack_masks(output[box]),
        is_checked[box] | is_changed[box],
    )
    is_mask_corrected = (original_masks != masks).any((1, 2, 3))  # the other masks do not change
    logits, grid = _build_initial_logits(result, box, original_masks), result.grid.crop(box)
    aligned_case = case.apply_transforms(
        {
            modality: transform
            for modality, transform in result.origin.transforms.items()
            if modality in case.scans
        }
    )
    offsets = _fit_logit_offsets(aligned_case, grid, logits, masks, is_checked, is_mask_corrected)
    propagated_masks = np.where(is_checked, masks[is_mask_corrected], logits[is_mask_corrected] + offsets > 0)
    for mask_index, mask in zip(np.flatnonzero(is_mask_corrected), propagated_masks, strict=True):
        masks[mask_index] = _remove_spurious_components(
            mask,
            masks[mask_index],
            is_checked,
            grid,
            allow_new_components=_CHANNELS[mask_index] in (Channel.ET, Channel.TC),
        )
    named_masks = dict(zip(_CHANNELS, masks, strict=True))
    nested_masks = labels.nest_regions({region: named_masks[Channel(region)] for region in NESTED_REGIONS})
    label_map = labels.build_labels_from_masks(nested_masks, named_masks[Channel.CAVITY])
    output[box] = np.where(is_checked, output[box], label_map)
    return result.with_corrected_labels(output)


def _remove_spurious_components(
    propagated_mask: NDArray,
    corrected_mask: NDArray,
    is_checked: NDArray,
    grid: Grid,
    *,
    allow_new_components: bool,
) -> NDArray:
    """Remove the small components that propagation created, since each would count as a lesion.

    Args:
        propagated_mask: One mask after propagation.
        corrected_mask: The same mask as the user left it. Its checked or small components are retained.
        is_checked: The voxels that the user verified or changed.
        grid: The grid of the three arrays.
        allow_new_components: Retain larger components that do not overlap `corrected_mask`, such as new
            enhancement inside a tumour.
    """
    min_voxel_count = int(np.ceil(_MIN_COMPONENT_ML / grid.voxel_ml))
    components = label_components(propagated_mask)
    is_retained = np.bincount(components[propagated_mask], minlength=1) >= min_voxel_count
    if not allow_new_components:
        is_retained &= np.bincount(components[corrected_mask], minlength=len(is_retained)) > 0
    is_retained[
        components[
            corrected_mask & (is_checked | ~cc3d.dust(corrected_mask, min_voxel_count, connectivity=26))
        ]
    ] = True
    return propagated_mask & is_retained[components]


def _validate_inputs(
    case: Case, result: Result, corrected: NDArray, checked: NDArray
) -> tuple[NDArray, NDArray]:
    """Check the arguments of `propagate`, and return `corrected` as uint8 and `checked` as bool."""
    if any(result.origin.inputs.get(name, digest) != digest for name, digest in case.digests.items()):
        raise CfciError(
            f"The result of {result.case_name} was computed from different scans than {case.name}."
        )
    for name, array in (("corrected", corrected), ("checked", checked)):
        if array.shape != result.labels.shape:
            raise CfciError(f"`{name}` has the shape {array.shape}; expected {result.labels.shape}.")
    allowed_titles = {0: "background"} | {label.value: title for label, title in result.label_titles.items()}
    if (
        invalid_values := set(np.unique(corrected[corrected != result.labels]).tolist())
        - allowed_titles.keys()
    ):
        allowed_text = ", ".join(f"{value} = {title}" for value, title in allowed_titles.items())
        raise CfciError(
            f"`corrected` holds the value {min(invalid_values):g}; expected one of {allowed_text}."
        )
    return corrected.astype(np.uint8), checked.astype(bool, copy=False)


def _find_working_box(result: Result, is_changed: NDArray) -> Box:
    """Return the box around the tumour and the changed voxels, with a margin for each."""
    margins = np.ceil(
        np.array([_MARGIN_MM, 2 * _NEIGHBOURHOOD_SIGMA_MM])[:, None] / result.grid.spacing
    ).astype(int)
    return merge_boxes(
        box
        and tuple(
            slice(max(axis_slice.start - axis_margin, 0), min(axis_slice.stop + axis_margin, length))
            for axis_slice, axis_margin, length in zip(box, margin.tolist(), is_changed.shape, strict=True)
        )
        for box, margin in zip((result.box, compute_bounding_box(is_changed)), margins, strict=True)
    )


def _stack_masks(label_map: NDArray) -> NDArray:
    """Return the (channel, x, y, z) masks of `_CHANNELS`."""
    label_map = np.ascontiguousarray(label_map)
    return np.stack([np.isin(label_map, CHANNEL_LABELS[channel]) for channel in _CHANNELS])


def _build_initial_logits(result: Result, box: Box, masks: NDArray) -> NDArray:
    """Return logits in the shape of `masks` whose signs match `masks`.

    They are the network's logits where those agree with the masks. Elsewhere their magnitude grows with the
    distance from the mask's boundary.
    """
    mask_tensor = torch.from_numpy(masks)
    logits = torch.full(masks.shape, -_MAX_LOGIT_MAGNITUDE)
    if result.probabilities:
        calibration = result.origin.calibration
        for region, probability in result.probabilities.crop(box).nested.items():
            temperature = calibration.get_temperature(region) if calibration else 1
            logits[_CHANNELS.index(Channel(region))] = temperature * torch.logit(
                torch.from_numpy(probability), 1e-6
            )
    for channel, mask in zip(logits, mask_tensor, strict=True):
        if mismatch_box := compute_bounding_box((is_mismatch := (channel > 0) != mask).numpy(), 6):
            depth_logits = _MAX_LOGIT_MAGNITUDE * blur_gaussian(
                2 * mask[mismatch_box].float() - 1, 2, result.grid.spacing
            )
            use_depth = is_mismatch[mismatch_box] if result.probabilities else torch.tensor(True)
            channel[mismatch_box] = depth_logits.where(use_depth, channel[mismatch_box])
    return (
        logits.clamp(_MIN_LOGIT_MAGNITUDE, _MAX_LOGIT_MAGNITUDE)
        .where(mask_tensor, logits.clamp(-_MAX_LOGIT_MAGNITUDE, -_MIN_LOGIT_MAGNITUDE))
        .numpy()
    )


def _fit_logit_offsets(
    case: Case,
    grid: Grid,
    logits: NDArray,
    target_masks: NDArray,
    is_checked: NDArray,
    is_mask_corrected: NDArray,
) -> NDArray:
    """Fit a perceptron to the corrections, and return the offsets that it predicts for the logits.

    Scans with finer voxels are downsampled to about 1 mm for the fit.

    Args:
        case: Its scans must be aligned.
        grid: The grid of the arrays.
        logits: Initial logits of shape (masks, x, y, z).
        target_masks: The corrected masks, of the same shape.
        is_checked: Shape (x, y, z): the voxels that the user verified or changed.
        is_mask_corrected: Shape (masks,): whether the user changed the mask.

    Returns:
        An array of shape (corrected masks, x, y, z).
    """
    factors = np.floor(1.25 / grid.spacing).clip(min=1).astype(int)
    coarse_grid, generator = grid.downsample(factors), torch.Generator().manual_seed(_SEED)

    def downsample(*channels: NDArray) -> Tensor:
        return torch.from_numpy(
            np.stack([Volume(channel, grid).average_pool(factors).data for channel in channels])
        )

    initial_logits, [checked_fraction] = downsample(*logits), downsample(is_checked)
    features = VoxelFeatures.from_case(
        case, grid, factors, initial_logits[(logits > 0).any((1, 2, 3)) | is_mask_corrected], generator
    )
    is_changed = downsample(*(target_masks[is_mask_corrected] != (logits[is_mask_corrected] > 0))) > 0
    is_in_range = blur_gaussian((initial_logits.amax(0) > 0).float(), 4, coarse_grid.spacing) > 0.01
    change_density = blur_gaussian(is_changed.any(0).float(), _NEIGHBOURHOOD_SIGMA_MM, coarse_grid.spacing)
    is_in_range |= (change_density > min(0.002, 0.03 * float(change_density.max()))) | is_changed.any(0)

    initial_logits = initial_logits[is_mask_corrected]
    inside = (initial_logits > 0).float()
    is_boundary = (blur_gaussian(inside, 0.8, coarse_grid.spacing) - inside).abs() > 0.05
    weights = torch.where(is_boundary & ~is_changed, _EDGE_WEIGHT, 1.0)
    targets = downsample(*(target_masks[is_mask_corrected] & is_checked)) / checked_fraction.clamp(min=1e-6)
    checked_indices, all_indices = (
        mask.flatten().nonzero()[:, 0] for mask in (is_in_range & (checked_fraction > 0), is_in_range)
    )
    sampled_indices = all_indices[torch.randint(len(all_indices), (20 * _BATCH_SIZE,), generator=generator)]
    sparsity_factor = max(_DENSE_CHECKED_FRACTION * len(all_indices) / len(checked_indices), 1) ** 0.8
    regularisation_weights = (
        _REGULARISATION_WEIGHT * sparsity_factor * (checked_fraction.flatten()[sampled_indices, None] == 0)
    )

    def gather_rows(maps: Tensor, flat_indices: Tensor) -> Tensor:
        return maps.flatten(1)[:, flat_indices].T.contiguous()

    parameters = _fit_perceptron(
        (
            features.gather_rows(checked_indices),
            *(gather_rows(maps, checked_indices) for maps in (initial_logits, targets, weights)),
        ),
        (
            features.gather_rows(sampled_indices),
            gather_rows(initial_logits, sampled_indices),
            gather_rows(initial_logits, sampled_indices).sigmoid(),
            regularisation_weights,
        ),
        generator,
    )
    offsets = torch.zeros(initial_logits.shape)
    for chunk in all_indices.split(8192):
        offsets.flatten(1)[:, chunk] = _run_perceptron(parameters, features.gather_rows(chunk)).T
    return np.stack([resample(Volume(channel, coarse_grid), grid) for channel in offsets.numpy()])


def _run_perceptron(parameters: list[Tensor], features: Tensor) -> Tensor:
    """Map (n, features) rows to (n, masks) logit offsets. `parameters` alternates weights and biases."""
    for weight, bias in zip(parameters[:-2:2], parameters[1::2], strict=False):
        features = F.linear(features, weight, bias).relu_()
    return 3 * F.linear(features, *parameters[-2:])


def _fit_perceptron(
    checked_data: tuple[Tensor, ...], unchecked_data: tuple[Tensor, ...], generator: torch.Generator
) -> list[Tensor]:
    """Fit a perceptron with two hidden layers, and return its weights and biases.

    Args:
        checked_data: Features, initial logits, targets and loss weights, with one row per checked voxel.
        unchecked_data: The same four tensors for a sample of the other voxels.
        generator: Draws the initial weights and the batches.
    """
    features, initial_logits, targets, weights = checked_data
    parameters = [
        (2 * torch.rand(shape, generator=generator) - 1) / width**0.5
        for width in (features.shape[1], _HIDDEN_WIDTH)
        for shape in ((_HIDDEN_WIDTH, width), (_HIDDEN_WIDTH,))
    ]
    parameters += [torch.zeros(initial_logits.shape[1], _HIDDEN_WIDTH), torch.zeros(initial_logits.shape[1])]
    # Importance sampling: most checked voxels are already correct, so the incorrect ones are drawn more often
    # and weighted less.
    sampling_weights = weights.amax(1) * (0.15 + (initial_logits.sigmoid() - targets).abs().amax(1).sqrt())
    checked_data = (
        features,
        initial_logits,
        targets,
        weights * (sampling_weights.mean() / sampling_weights)[:, None],
    )
    batches = torch.multinomial(
        sampling_weights, _STEP_COUNT * _BATCH_SIZE, replacement=True, generator=generator
    ).view(_STEP_COUNT, -1)
    first_moments, second_moments = (
        [torch.zeros_like(parameter) for parameter in parameters] for _ in range(2)
    )
    step_counts = [torch.zeros(()) for _ in parameters]
    for step, checked_indices in enumerate(batches):
        unchecked_indices = torch.randint(len(unchecked_data[0]), (_BATCH_SIZE // 2,), generator=generator)
        with torch.enable_grad():
            leaves = [parameter.detach().requires_grad_() for parameter in parameters]
            losses = [
                F.binary_cross_entropy_with_logits(
                    _run_perceptron(leaves, inputs[indices]) + base_logits[indices],
                    batch_targets[indices],
                    weight[indices],
                )
                for (inputs, base_logits, batch_targets, weight), indices in (
                    (checked_data, checked_indices),
                    (unchecked_data, unchecked_indices),
                )
            ]
            gradients = list(torch.autograd.grad(losses, leaves))
        learning_rate = _LEARNING_RATE * min(1, 2 * (1 - step / _STEP_COUNT))
        # The AdamW class would import torch's compiler, which takes longer than the whole fit.
        adamw(
            parameters,
            gradients,
            first_moments,
            second_moments,
            [],
            step_counts,
            lr=learning_rate,
            **_ADAMW_OPTIONS,
        )
    return parameters
