"""CFCI-Net as a `Predictor`, with its fallbacks for too little memory and half precision."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from cfci_core.cases.protocol import Protocol
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid
from cfci_core.inference.predictor import Prediction
from cfci_core.inference.tta import Inferer, estimate_max_batch_size
from cfci_core.labels import Channel
from cfci_core.modality import Modality
from cfci_core.models.card import ModelCard
from cfci_core.models.device import (
    CPU,
    is_out_of_memory,
    select_memory_format,
    select_precision,
    set_cudnn_benchmark,
)
from cfci_core.models.weights import Model
from cfci_core.network.blocks import fold_batch_norms
from cfci_core.preprocess.normalise import NormalisedCase
from cfci_core.preprocess.prepare import PreparedCase


class CfciPredictor:
    """The CFCI-Net of `model`, ready for inference on `device`."""

    def __init__(self, model: Model[ModelCard], device: torch.device) -> None:
        self.description, self.device = model.card.describe(), device
        self.precision = select_precision(device)
        self.network = model.build_network()
        fold_batch_norms(self.network)
        self.network.to(memory_format=select_memory_format(device))
        self._gpu_executor = ThreadPoolExecutor(1)

    def warm_up(self) -> None:
        """Run the network once if it is on a GPU, whose libraries take seconds to initialise."""
        if self.device.type != "cpu":
            shape = (self.description.protocol.window or 64,) * 3
            image, fill = torch.zeros(len(Modality), *shape), np.zeros((len(Modality), 1, 1, 1), np.float32)
            blank_case = NormalisedCase(image, np.ones(shape, bool), Grid(shape, np.eye(4)), fill)
            self.predict_normalised(blank_case, self.description.protocol, lambda fraction: None)

    def predict(
        self, prepared: PreparedCase, protocol: Protocol, progress: Callable[[float], None]
    ) -> Prediction:
        """Normalise `prepared` as `protocol` says, and run the network on it."""
        return self.predict_normalised(prepared.normalise_for(protocol), protocol, progress)

    def predict_normalised(
        self, normalised: NormalisedCase, protocol: Protocol, progress: Callable[[float], None]
    ) -> Prediction:
        """Run the network, falling back to smaller batches, the CPU or float32 if necessary.

        On the CPU, calls from several threads run concurrently. On a GPU they are serialised on one thread,
        because each thread would have to rebuild cuDNN's execution plans.

        Args:
            normalised: The network's input.
            protocol: Selects the sliding window and the number of flips.
            progress: Called with the completed fraction of the forward passes.

        Raises:
            CfciError: The CPU has too little memory, or the logits are not finite in float32.
        """
        if self.device.type == "cpu":
            return self._predict_with_fallbacks(normalised, protocol, progress)
        return self._gpu_executor.submit(
            set_cudnn_benchmark(bool(protocol.window))(self._predict_with_fallbacks),
            normalised,
            protocol,
            progress,
        ).result()

    def _predict_with_fallbacks(
        self, normalised: NormalisedCase, protocol: Protocol, progress: Callable[[float], None]
    ) -> Prediction:
        voxel_count = protocol.window**3 or math.prod(normalised.grid.shape)
        batch_size = estimate_max_batch_size(self.network, self.device, voxel_count)
        inferer = Inferer(self.network, self.device, self.precision, batch_size, progress)
        fallback_warnings: list[str] = []
        while True:
            try:
                if self.device.type != "cpu":
                    self.network.to(inferer.device)
                logits = inferer.compute_logits(normalised, protocol)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if inferer.batch_size > 1:
                    inferer.batch_size //= 2
                    fallback_warnings.append(
                        f"The GPU ran out of memory; batches were cut to {inferer.batch_size}."
                    )
                elif inferer.device.type != "cpu":
                    inferer.device = CPU
                    inferer.precision = select_precision(inferer.device)
                    fallback_warnings.append("The GPU ran out of memory, so the CPU was used.")
                else:
                    raise CfciError("There is not enough free memory to run this model.") from error
                continue
            if logits.sum().isfinite():
                channels = dict(zip(self.network.config.output_channels, logits, strict=True))
                channels.pop(Channel.BACKGROUND, None)
                return Prediction(
                    channels, normalised, inferer.device, inferer.precision, tuple(fallback_warnings)
                )
            if inferer.precision == torch.float32:
                raise CfciError(f"The model {self.description.info.name} gave values that are not finite.")
            inferer.precision = torch.float32
            fallback_warnings.append("Half precision gave values that were not finite, so float32 was used.")
