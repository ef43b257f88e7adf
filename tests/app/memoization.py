"""Memoization of slow pure functions, since most window tests use the same few cases.

Tests with the `unpatched` marker, and those that run `cfci-viewer` as a subprocess, are not memoized.
"""

import hashlib
import os
import pickle
import pkgutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch


def _hash_array(array):
    return array.dtype.str, array.shape, array.strides, zlib.crc32(np.ravel(array, "K"))


def _build_grid_key(grid):
    return grid.affine.tobytes()


def _build_nifti_key(path, channel=None):
    return (path.suffix, zlib.crc32(path.read_bytes()), channel) if path.is_file() else None


def _hash_tensor(tensor):
    return tensor.dtype, _hash_array(tensor.float().numpy())


def _describe_module(module):
    """Return the class and public attributes of `module`, which include its configuration and mode."""
    return type(module), {name: value for name, value in vars(module).items() if not name.startswith("_")}


def build_forward_key(network, image):
    """Return the cache key of a forward pass, or None on CUDA, outside inference mode or with hooks.

    The key covers the input, the weights, every module's configuration, and the autocast precision.
    Hooks mark an occlusion or ablation experiment, whose output must be computed.
    """
    if (
        image.is_cuda
        or not torch.is_inference_mode_enabled()
        or any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    ):
        return None
    return (
        [(name, _describe_module(module)) for name, module in network.named_modules()],
        [_hash_tensor(tensor) for tensor in (image, *network.parameters(), *network.buffers())],
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )


def _build_mni_key(prepared, tumour):
    return (
        prepared.original.digests,
        prepared.transforms,
        prepared.brain.compute_digest(),
        tumour.compute_digest(),
    )


# Qualified function name -> key builder, which returns everything that the function's output depends on,
# or None to bypass the cache.
_WINDOW_KEY_BUILDERS = {
    "cfci_core.io.nifti.read_image": _build_nifti_key,
    "cfci_core.measure.scores.compute_hd95": lambda first_mask, second_mask, spacing: (
        _hash_array(first_mask),
        _hash_array(second_mask),
        spacing,
    ),
    "cfci_core.measure.diameters.compute_diameters": lambda mask, labels, grid, kind: (
        _hash_array(mask),
        _hash_array(labels),
        _build_grid_key(grid),
        kind,
    ),
    "cfci_app.controllers.surfaces._build_cortex_mesh": lambda case_state: (
        case_state.case.digests,
        case_state.transforms,
        case_state.brain_mask and case_state.brain_mask.compute_digest(),
    ),
}
_WORKER_KEY_BUILDERS = {
    "cfci_core.network.cfci_net.CFCINet.forward": build_forward_key,
    "cfci_core.network.unet.UNet.forward": build_forward_key,
    "cfci_core.network.classifier.Classifier.forward": build_forward_key,
    "cfci_app.jobs.worker.register_to_mni": _build_mni_key,
}
_window_cache = {}


@dataclass
class _DiskCache:
    """Cache of pickled values, one file per key, shared between worker processes."""

    directory: Path

    def __contains__(self, key):
        return (self.directory / key).exists()

    def __getitem__(self, key):
        return pickle.loads((self.directory / key).read_bytes())

    def __setitem__(self, key, value):
        temporary_path = self.directory / f"{key}.{os.getpid()}"  # a worker may be killed mid-write
        temporary_path.write_bytes(pickle.dumps(value))
        temporary_path.replace(self.directory / key)


def memoize(qualified_name, build_key, cache):
    function = pkgutil.resolve_name(qualified_name)

    def call_memoized(*args, **kwargs):
        if kwargs or (inputs := build_key(*args)) is None:
            return function(*args, **kwargs)
        key = hashlib.sha256(repr((qualified_name, inputs)).encode()).hexdigest()
        if key in cache:
            return cache[key]
        value = cache[key] = function(*args)
        return value

    return call_memoized


def patch_window_process(monkeypatch):
    for qualified_name, build_key in _WINDOW_KEY_BUILDERS.items():
        monkeypatch.setattr(qualified_name, memoize(qualified_name, build_key, _window_cache))


def serve_memoized(directory, connection):
    """Run the worker's entry point with memoized functions, whose cache is shared in `directory`."""
    for qualified_name, build_key in _WORKER_KEY_BUILDERS.items():
        owner, _, attribute = qualified_name.rpartition(".")
        setattr(
            pkgutil.resolve_name(owner), attribute, memoize(qualified_name, build_key, _DiskCache(directory))
        )
    pkgutil.resolve_name("cfci_app.jobs.spawn.serve")(connection)
