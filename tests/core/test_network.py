import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from cfci_core.errors import CfciError
from cfci_core.models.weights import load_model
from cfci_core.network.blocks import SubVoxelHead, fold_batch_norms
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import PRESETS, NetworkConfig
from cfci_core.network.layers import compute_attention
from cfci_core.network.scff import SCFF, compute_adaptive_kernel_size
from cfci_core.network.size import count_parameters
from cfci_core.network.variants import ABLATION_TABLES
from tests.builders import needs_bfloat16

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def build_seeded_state_dict(token_grid=8):
    """Return seeded random weights with the keys and shapes of the authors' checkpoint.

    `stand_in_logits.npy` holds the output of the authors' code for these weights.
    """
    state_dict = {}
    for name, shape_text in (
        line.split("\t") for line in (DATA_DIRECTORY / "authors_keys.tsv").read_text().splitlines()
    ):
        if shape_text == "scalar":
            state_dict[name] = torch.tensor(1)
            continue
        shape = (1, 384, token_grid**3) if "position" in name else tuple(map(int, shape_text.split("x")))
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        values_by_suffix = {
            "act.weight": 0.25 + 0.1 * noise,
            "running_var": 1 + 0.3 * abs(noise),
            "position_embedding": 0.5 * noise,
            ("bias", "running_mean"): 0.1 * noise,
            "": 1 + 0.2 * noise if noise.ndim == 1 else noise / np.sqrt(noise[0].size),
        }
        state_dict[name] = torch.tensor(
            next(values for suffix, values in values_by_suffix.items() if name.endswith(suffix))
        ).float()
    return state_dict


def build_input_image():
    rng = np.random.RandomState(0)
    blocks = rng.standard_normal((4, 4, 4, 4)).repeat(16, 1).repeat(16, 2).repeat(16, 3)
    return torch.tensor(blocks + 0.3 * rng.standard_normal(blocks.shape)).float()[None]


@pytest.fixture(scope="module")
def authors_state_dict():
    return build_seeded_state_dict()


def save_checkpoint(directory, state_dict):
    torch.save({"net": state_dict, "optimizer": {}, "scheduler": {}, "epoch": 200}, directory / "authors.pkl")
    return directory / "authors.pkl"


@pytest.mark.parametrize("is_optimised", [False, True])
def test_paper_preset_matches_authors_logits(tmp_path, authors_state_dict, is_optimised):
    model = load_model(save_checkpoint(tmp_path, authors_state_dict))
    network = model.build_network()
    if is_optimised:
        fold_batch_norms(network)
        network.to(memory_format=torch.channels_last_3d)
    with torch.inference_mode():
        logits = network(build_input_image())[0][0, :, 1::4, 1::4, 1::4]
    assert np.abs(logits.numpy() - np.load(DATA_DIRECTORY / "stand_in_logits.npy")).max() < 2e-4
    assert (model.card.protocol.orientation, model.card.protocol.normalisation) == ("LPS", "padded")
    assert model.card.protocol.min_et == 0


@pytest.mark.parametrize(
    ("modify_state_dict", "expected_message"),
    [
        (lambda state_dict: state_dict.pop("convds0.bias"), "lacks tensor convds0.bias"),
        (
            lambda state_dict: state_dict.pop("t1_backbone.conv0_0.conv2.act.weight"),
            "lacks tensor t1_backbone",
        ),
        (lambda state_dict: state_dict.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (
            lambda state_dict: state_dict.update({"convds0.bias": torch.ones(3)}),
            "wrong shape for tensor convds0.bias",
        ),
    ],
)
def test_checkpoint_with_missing_extra_or_misshapen_tensor_is_rejected(
    tmp_path, authors_state_dict, modify_state_dict, expected_message
):
    modified_state_dict = dict(authors_state_dict)
    modify_state_dict(modified_state_dict)
    with pytest.raises(CfciError, match=expected_message):
        load_model(save_checkpoint(tmp_path, modified_state_dict))


def test_checkpoint_pickle_payload_is_rejected_without_execution(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CfciError, match="refused"):
        load_model(save_checkpoint(tmp_path, Payload()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_millions"),
    [
        ({}, 10.61),
        ({"mfc": False, "mfi": False}, 5.19),
        ({"mfi": False}, 8.21),
        ({"mfc": False}, 12.63),
        *zip(list(ABLATION_TABLES["6"].values())[:6], (10.31, 10.90, 12.98, 14.17, 9.71, 11.50), strict=True),
    ],
)
def test_parameter_counts_match_paper(overrides, expected_millions):
    assert count_parameters(NetworkConfig(**overrides)) / 1e6 == pytest.approx(expected_millions, abs=0.01)


VARIANTS = {**ABLATION_TABLES["3"], **ABLATION_TABLES["4"], **ABLATION_TABLES["5"]}
VARIANTS["text"] = {"scff_kernel": "adaptive", "scff_norm": "batch", "skip_levels": 4, "alpha": 0.5}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_of_every_variant_receives_gradient(preset, variant):
    small_config = {"widths": (4, 4, 8, 8), "heads": 2, "token_grid": 0, "l1": 2, "l2": 1}
    network = CFCINet(NetworkConfig(**PRESETS[preset].model_dump() | small_config | VARIANTS[variant]))
    head_logits = network(torch.randn(1, 4, 32, 48, 32), supervise=True)
    sum(logits.square().mean() for logits in head_logits).backward()
    assert head_logits[0].shape[2:] == (32, 48, 32)
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize(("pairing", "paired_index"), [("t1+t2", 1), ("t1+t1ce", 2), ("t1+flair", 3)])
def test_scff_fuses_t1_with_configured_modality(pairing, paired_index):
    scff = SCFF(4, NetworkConfig(pairing=pairing))
    scff.refine = torch.nn.Sequential()
    features = [torch.randn(1, 4, 3, 3, 3, requires_grad=True) for _ in range(4)]
    scff(features)[:, :4].sum().backward()
    assert [index for index, feature in enumerate(features) if feature.grad.any()] == [0, paired_index]


def test_adaptive_kernel_size_matches_equation_4():
    assert [compute_adaptive_kernel_size(width) for width in (8, 24, 96, 128, 512)] == [3, 3, 3, 5, 5]


def test_subvoxel_head_output_depends_on_intensities_of_same_voxel_only():
    image = torch.randn(1, 4, 4, 6, 8, requires_grad=True)
    torch.manual_seed(0)
    SubVoxelHead(5, 4, 3)(torch.randn(1, 5, 2, 3, 4), image)[0, :, 3, 2, 5].sum().backward()
    assert image.grad[0].abs().sum(0).nonzero().tolist() == [[3, 2, 5]]


@torch.no_grad()
def test_bfloat16_attention_matches_torch_for_keys_with_large_offset():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, 300, 12)
    qkv = [tensor.bfloat16() for tensor in (2 * q, k + 20, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*(tensor.double() for tensor in qkv))
    assert (compute_attention(*qkv) - expected).norm() < 0.02 * expected.norm()


@needs_bfloat16
def test_bfloat16_logits_are_within_five_percent_of_authors_logits(tmp_path, authors_state_dict):
    network = (
        load_model(save_checkpoint(tmp_path, authors_state_dict))
        .build_network()
        .to(memory_format=torch.channels_last_3d)
    )
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        logits = network(build_input_image())[0][0, :, 1::4, 1::4, 1::4].float().numpy()
    expected = np.load(DATA_DIRECTORY / "stand_in_logits.npy")
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
