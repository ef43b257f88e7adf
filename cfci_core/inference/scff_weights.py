"""Inspection of SCFF's selection weights, and occlusion experiments."""

__lazy_modules__ = ["monai.inferers"]

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from torch import Tensor

from cfci_core.cases.options import Options
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.geometry import Volume, resample
from cfci_core.inference.cfci_predictor import CfciPredictor
from cfci_core.inference.segmenter import Segmenter
from cfci_core.inference.tta import pad_for_network
from cfci_core.modality import CHANNELS, Modality
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.scff import MODALITY_PAIRS, SelectionGate
from cfci_core.preprocess.prepare import PreparedCase


@dataclass(frozen=True)
class _NamedGate:
    name: str
    module: SelectionGate


_RANK_NAMES = ("most selective channel", "second channel", "third channel")


def _get_network(segmenter: Segmenter) -> CFCINet:
    if not isinstance(segmenter.predictor, CfciPredictor):
        raise CfciError(
            f"The model {segmenter.description.info.name} is not a CFCI-Net, so it cannot be inspected"
        )
    return segmenter.predictor.network


def compute_scff_weights(segmenter: Segmenter, prepared: PreparedCase) -> dict[str, Volume]:
    """Compute the selection weight of eq. 7 for each modality pair and level.

    A weight above 0.5 favours the pair's first scan. Forward hooks read the weights in a separate pass, so
    they affect no result.

    Returns:
        Volumes at their level's resolution, by display name. First come three channels per pair and level, in
        descending order of mean deviation from 0.5 inside the brain; then the means over all channels.

    Raises:
        CfciError: The model has no SCFF.
    """
    network, protocol = _get_network(segmenter), segmenter.description.protocol
    if not network.config.scff:
        raise CfciError(
            f"The model {segmenter.description.info.name} has no SCFF, so it has no selection weights"
        )
    gates = [
        _NamedGate(f"{first} over {second}, level {level}", module)
        for level, scff in network.scff.items()
        for (first, second), module in zip(MODALITY_PAIRS[network.config.pairing], scff.select, strict=True)  # type: ignore[arg-type]
    ]
    captured_weights: dict[torch.nn.Module, Tensor] = {}

    def predict_weights(image: Tensor) -> list[Tensor]:
        network(image)
        return [captured_weights[gate.module] for gate in gates]

    def capture_weight(module: torch.nn.Module, inputs: object, weight: Tensor) -> None:
        captured_weights[module] = weight

    normalised = prepared.normalise_for(protocol)
    block, start = pad_for_network(normalised, network.config.stride, protocol.window)
    image = block[None].to(next(network.parameters()).device)
    handles = [gate.module.register_forward_hook(capture_weight) for gate in gates]
    try:
        with torch.inference_mode():
            if protocol.window:
                weight_maps = list(
                    sliding_window_inference(image, (protocol.window,) * 3, 1, predict_weights, 0)
                )
            else:
                weight_maps = predict_weights(image)
    finally:
        for handle in handles:
            handle.remove()

    input_grid, channel_entries, mean_volumes = normalised.grid.crop_or_pad(start, block.shape[1:]), [], {}
    for gate, weight in zip(gates, weight_maps, strict=True):
        grid, channels = input_grid.downsample(block.shape[1] // weight.shape[2]), weight[0].cpu().numpy()
        deviations = np.abs(channels[:, resample(prepared.brain, grid)] - 0.5).mean(1)
        channel_entries += [
            (-deviations[channel], f"{gate.name}, {rank_name}", Volume(channels[channel].copy(), grid))
            for rank_name, channel in zip(_RANK_NAMES, np.argsort(-deviations), strict=False)
        ]
        mean_volumes[f"{gate.name}, mean of all channels"] = Volume(channels.mean(0), grid)
    return {
        name: volume for _, name, volume in sorted(channel_entries, key=lambda entry: entry[0])
    } | mean_volumes


def predict_with_occlusion(
    segmenter: Segmenter, prepared: PreparedCase, options: Options, occluded_modality: Modality | None
) -> Result:
    """Segment a case with one scan or SCFF's selection occluded.

    Args:
        segmenter: The model to examine.
        prepared: The case.
        options: As for `Segmenter.predict`.
        occluded_modality: The scan to set to zero. None fixes SCFF's weights at 0.5 instead.

    Returns:
        An uncalibrated result whose model name and first warning describe the experiment.
    """

    def zero_modality(module: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        assert occluded_modality is not None
        return inputs[0].index_fill(
            1, torch.tensor(CHANNELS.index(occluded_modality), device=inputs[0].device), 0
        )

    def replace_weight(module: torch.nn.Module, inputs: object, weight: Tensor) -> Tensor:
        return torch.full_like(weight, 0.5)

    network = _get_network(segmenter)
    gates = [module for module in network.modules() if isinstance(module, SelectionGate)]
    with ExitStack() as exit_stack:
        for handle in (
            [network.register_forward_pre_hook(zero_modality)]
            if occluded_modality
            else [gate.register_forward_hook(replace_weight) for gate in gates]
        ):
            exit_stack.enter_context(handle)
        result = segmenter.predict(prepared, options)
    description = (
        f"{occluded_modality} hidden from the network"
        if occluded_modality
        else "SCFF's weights held at one half"
    )
    model = result.origin.model.model_copy(update={"name": f"{result.origin.model.name}, {description}"})
    return result.with_provenance(
        model=model,
        settings=None,
        calibration=None,
        warnings=(f"An experiment, with {description}.", *result.origin.warnings),
    )
