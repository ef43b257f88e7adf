"""Preparation of a case for the network: the sequence of alignment, skull stripping and input checks."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from cfci_core.cases.case import Case
from cfci_core.cases.midline import Midline
from cfci_core.cases.options import Options
from cfci_core.geometry import Volume
from cfci_core.modality import Modality
from cfci_core.models.device import CPU
from cfci_core.preprocess import checks
from cfci_core.preprocess.brain_mask import apply_brain_mask
from cfci_core.preprocess.case_alignment import CaseAligner, list_misaligned_scans
from cfci_core.preprocess.exclusion import apply_check_findings
from cfci_core.preprocess.prepared_case import PreparedCase, build_inputs
from cfci_core.preprocess.progress import ProgressCallback, ignore_progress
from cfci_core.preprocess.scan_analysis import ScanAnalysis, validate_head_sizes
from cfci_core.preprocess.skull_stripping import predict_brain_mask, resample_mask_to_1_mm
from cfci_core.preprocess.symmetry import find_symmetry_plane


def prepare_unchecked(
    original: Case,
    options: Options,
    progress: ProgressCallback = ignore_progress,
    *,
    realign_stripped: bool = True,
    device: torch.device = CPU,
) -> PreparedCase:
    """Align, skull-strip and normalise a case as needed, without the image-based input checks.

    Args:
        original: The case as read.
        options: Supplies `allow_missing`, and any user-supplied brain mask and transforms.
        progress: Called at the start of every stage.
        realign_stripped: Also detect and register misaligned skull-stripped scans, and search again for any
            scan that does not match after registration. This requires the check thresholds.
        device: The network's device, on which the scans are normalised.

    Returns:
        The prepared case, with no failed checks.

    Raises:
        CfciError: A required scan is missing, a scan has an impossible size or contains no brain, or the
            brain mask does not overlap the scans.
    """
    original.require_scans(allow_missing=options.allow_missing)
    progress("Checking the scans", 0.01)
    validate_head_sizes(original)
    analysis, anchor, inputs = ScanAnalysis(original), original.anchor, None
    unstripped_modalities = analysis.list_scans_with_skull()
    user_mask = options.brain_mask and resample_mask_to_1_mm(options.brain_mask, original)

    misaligned = [modality for modality, scan in original.scans.items() if scan is not anchor]
    if not unstripped_modalities and all(
        original.scans[m].cropped_volume.grid.overlaps(anchor.cropped_volume.grid) for m in misaligned
    ):
        inputs = build_inputs(original, device)
        misaligned = list_misaligned_scans(*inputs, original) if realign_stripped else []
    user_transforms = {m: np.array(matrix) for m, matrix in options.transforms.items() if m in original.scans}
    misaligned = [modality for modality in misaligned if modality not in user_transforms]
    user_transforms = {
        m: matrix for m, matrix in user_transforms.items() if not np.allclose(matrix, np.eye(4))
    }
    aligner = CaseAligner(analysis, user_mask, stripped=not unstripped_modalities)

    def build_prepared_case(estimated_transforms: dict[Modality, NDArray]) -> PreparedCase:
        """Move, skull-strip and normalise the scans."""
        transforms, brain = estimated_transforms | user_transforms, user_mask
        notes = [*original.files.selection_reasons.values(), *aligner.list_notes(estimated_transforms)]
        if user_transforms:
            notes.append(f"The given alignment was used for {', '.join(user_transforms)}.")
        case = original.apply_transforms(transforms)
        if brain:
            notes.append("The brain was cut out by the given mask.")
        elif unstripped_modalities:
            progress("Finding the brain", 0.04)
            brain = predict_brain_mask(analysis, case, transforms)
            notes.append("The brain was cut out by the brain-mask network.")
        if brain:
            case = replace(case, scans={m: apply_brain_mask(scan, brain) for m, scan in case.scans.items()})
        normalised, coarse = build_inputs(case, device) if inputs is None or transforms or brain else inputs

        brain_volume = Volume(normalised.brain, normalised.grid)
        # A raw head may be tilted, and an aligned mirrored scan is detectable only about the true plane.
        plane = (
            find_symmetry_plane(analysis.get_image(original.anchor_modality), brain_volume)
            if unstripped_modalities or transforms
            else Midline.from_brain_mask(brain_volume)
        )
        return PreparedCase(original, transforms, case, normalised, coarse, bool(brain), plane, tuple(notes))

    if not misaligned:
        return build_prepared_case({})
    progress("Aligning the scans", 0.02)
    transforms = aligner.align(misaligned)
    prepared = build_prepared_case(transforms)
    if realign_stripped and (corrected_transforms := aligner.realign(prepared, misaligned)):
        return build_prepared_case(transforms | corrected_transforms)
    return prepared


def prepare(
    original: Case,
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    device: torch.device = CPU,
) -> PreparedCase:
    """Align, skull-strip and normalise a case as needed, and run the input checks.

    Args:
        original: The case as read.
        options: Segmentation options. None selects the defaults.
        progress: Called at the start of every stage.
        device: The network's device, on which the scans are normalised.

    Returns:
        The prepared case.

    Raises:
        CfciError: The case cannot be prepared, or fails a blocking input check.
    """
    options = options or Options()
    prepared = prepare_unchecked(original, options, progress, device=device)
    return apply_check_findings(
        prepared, checks.check_inputs(prepared.coarse, prepared.stripped, prepared.symmetry_plane), options
    )
