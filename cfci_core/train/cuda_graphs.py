"""CUDA graphs. A training step has thousands of small kernels, which take longer to launch than to run."""

import gc
from collections.abc import Callable
from typing import Any

import torch

_WARM_UP_CALL_COUNT = 3  # cuDNN selects its kernels during these calls, which cannot be captured


class CudaGraphRunner[T]:
    """Captures a function's GPU work in a CUDA graph, and replays it in one launch on later calls.

    The function must take a named tuple of tensors with constant shapes, and copy no value to the host. Each
    call overwrites the tensors that the previous call returned.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self._call_count = function, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, batch: Any) -> T:
        """Return the function's outputs for `batch`: computed eagerly during the warm-up, then by replay."""
        self._call_count += 1
        if self._call_count <= _WARM_UP_CALL_COUNT:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                outputs = self._function(batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return outputs
        if self._call_count == _WARM_UP_CALL_COUNT + 1:
            self._inputs = batch._make(tensor.clone() for tensor in batch)
            gc.collect()  # an earlier graph must not be destroyed during this capture
            # The thread-local mode allows a data loader's thread to pin memory during the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = self._function(self._inputs)
        for graph_input, tensor in zip(self._inputs, batch, strict=True):
            graph_input.copy_(tensor)
        self._graph.replay()
        return self._outputs
