import copy
from collections import OrderedDict

import pytest

from tests.app import memoization


class _LruCache(OrderedDict):
    """A least-recently-used cache that stores and returns deep copies."""

    def __init__(self, max_size):
        self.max_size = max_size

    def __getitem__(self, key):
        self.move_to_end(key)
        return copy.deepcopy(super().__getitem__(key))

    def __setitem__(self, key, value):
        super().__setitem__(key, copy.deepcopy(value))
        if len(self) > self.max_size:
            self.popitem(last=False)


_FORWARD_CACHES = {
    "cfci_core.network.cfci_net.CFCINet.forward": _LruCache(20),
    "cfci_core.network.unet.UNet.forward": _LruCache(30),
    "cfci_core.network.classifier.Classifier.forward": _LruCache(200),
}


@pytest.fixture(scope="module")
def cached_forward_passes():
    """Cache network outputs by weights and input, for tests of the code around the networks."""
    with pytest.MonkeyPatch.context() as patch:
        for name, output_cache in _FORWARD_CACHES.items():
            patch.setattr(name, memoization.memoize(name, memoization.build_forward_key, output_cache))
        yield
