"""The tests' cache must never return one network's output for another."""

import pytest
import torch

from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import PRESETS
from tests.app.memoization import build_forward_key

_CONFIG = PRESETS["compact"].model_copy(update={"widths": (2, 2, 2, 6)})


def build_network(**changes):
    torch.manual_seed(0)
    return CFCINet(_CONFIG.model_copy(update=changes)).eval()


def format_key(network):
    with torch.inference_mode():
        return repr(build_forward_key(network, torch.ones(1, 4, 16, 16, 16)))


@pytest.mark.parametrize("changes", [{"alpha": 0.5}, {"pairing": "t1+flair"}, {"heads": 1}])
def test_forward_key_distinguishes_configurations_with_equal_weights(changes):
    network, changed_network = build_network(), build_network(**changes)
    torch.testing.assert_close(network.state_dict(), changed_network.state_dict(), rtol=0, atol=0)
    assert format_key(network) == format_key(build_network()) != format_key(changed_network)


def test_forward_key_distinguishes_weights_mode_and_precision():
    network = build_network()
    keys = [format_key(network)]
    with torch.autocast("cpu", torch.bfloat16):
        keys.append(format_key(network))
    keys.append(format_key(network.train()))
    next(network.parameters()).data += 1
    keys.append(format_key(network))
    assert len(set(keys)) == 4
