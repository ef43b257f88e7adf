"""Simulated surgery and small lesions, the sampling of tumour-free cases, and widening a network."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cfci_core.errors import CfciError
from cfci_core.labels import Channel, Label, Region
from cfci_core.modality import CHANNELS, Modality
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import PRESETS
from cfci_core.network.widening import widen_weights
from cfci_core.train import surgery
from cfci_core.train.anatomy import measure_anatomy
from cfci_core.train.loss import Objective
from cfci_core.train.pasting import Donor, paste_lesion
from cfci_core.train.patches import PatchDataset
from cfci_core.train.recipe import Loss, load_recipe
from cfci_core.train.targets import LABEL_MEMBERSHIP, TARGET_CHANNELS, Masks

T1CE, T2 = CHANNELS.index(Modality.T1CE), CHANNELS.index(Modality.T2)
CSF = np.array([3 if modality is Modality.T2 else -2.5 for modality in CHANNELS], np.float32)
RADIUS = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
SITE = surgery.SurgicalSite(np.full(3, 23.5), np.array([23.5, 23.5, 47]), CSF)


def build_patch():
    """Return the image, labels and target of a ring-enhancing tumour in a spherical brain."""
    labels = np.select([RADIUS < 7, RADIUS < 11, RADIUS < 16], [Label.NCR, Label.ET, Label.ED]).astype("u1")
    image = torch.full((4, 48, 48, 48), 0.1)
    image[T1CE, labels == Label.ET] = 4
    image[:, RADIUS > 23] = 0
    return image, labels, torch.tensor(LABEL_MEMBERSHIP).float()[:, labels.astype(int)]


@pytest.mark.parametrize("resect", [surgery.resect_core, surgery.resect_near_tumour])
@pytest.mark.parametrize("seed", range(6))
def test_simulated_cavity_is_fluid_inside_brain_and_outside_nested_tumour(resect, seed):
    image, _, target = build_patch()
    masks = Masks(*target)
    resect(image, masks, SITE, np.random.default_rng(seed))
    is_cavity = masks.cavity > 0
    assert is_cavity.sum() > 200
    assert not (masks.whole * masks.cavity).any()
    assert ((masks.enhancing <= masks.core) & (masks.core <= masks.whole)).all()
    assert image[T2][is_cavity].quantile(0.9) > 1.5
    assert not image[:, RADIUS > 23].any()
    assert not target[:, RADIUS > 23].any()


def test_liquefied_necrosis_keeps_its_labels():
    image, _, target = build_patch()
    expected_target = target.clone()
    surgery.liquefy_necrosis(image, Masks(*target), CSF, np.random.default_rng(0))
    assert image[T2, RADIUS < 4].mean() > 1.5
    assert torch.equal(target, expected_target)


@pytest.mark.parametrize("volume_ml", [0.5, 2.5])
def test_pasted_lesion_has_requested_volume_and_position(volume_ml):
    donor_image, labels, _ = build_patch()
    lesion = Donor(donor_image.numpy(), labels, torch.device("cpu")).shrink(
        np.random.default_rng(0), volume_ml
    )
    image, target = torch.full((4, 48, 48, 48), 0.1), torch.zeros(4, 48, 48, 48)
    paste_lesion(image, target, lesion, (15, 24, 33))
    masks = Masks(*target)
    assert masks.whole.sum() / 1000 == pytest.approx(volume_ml, rel=0.1)
    assert masks.whole.nonzero().float().mean(0).tolist() == pytest.approx([15, 24, 33], abs=1.5)
    assert image[T1CE][masks.enhancing > 0].mean() > 2


def test_anatomy_finds_csf_levels_and_keeps_points_clear_of_tumour_and_ventricle():
    x, y, z = np.indices((90, 60, 60))
    brain = (np.abs(x - 45) < 42) & (np.abs(y - 30) < 27) & (np.abs(z - 30) < 27)
    is_central = (np.abs(y - 30) < 8) & (np.abs(z - 30) < 8)
    ventricle, tumour = is_central & (np.abs(x - 24) < 8), is_central & (np.abs(x - 66) < 8)
    image = np.where(ventricle, CSF[:, None, None, None], 0.1) * brain
    anatomy = measure_anatomy(image, tumour * np.uint8(Label.ED), brain)
    assert anatomy.csf_levels.tolist() == CSF.tolist()
    assert len(anatomy.parenchyma_points) > 100
    assert (brain & ~ventricle & ~tumour)[*anatomy.parenchyma_points.T].all()
    assert anatomy.volumes_ml[Region.WT] == pytest.approx(tumour.sum() / 1000, rel=0.2)


def test_case_groups_are_sampled_in_recipe_fractions():
    groups = {"subregions": (True, True), "whole tumour": (True, False), "tumour-free": (False, True)}
    cases = [
        SimpleNamespace(
            digest=name, has_tumour=has_tumour, has_parts=has_parts, low_grade=False, modalities=()
        )
        for name, (has_tumour, has_parts) in groups.items()
    ]
    recipe = load_recipe(
        "compact", ["sampling.tumour_free_fraction = 0.2", "sampling.whole_tumour_share = 0.25"]
    )
    dataset = PatchDataset(cases, recipe)
    counts = Counter(dataset._select_case(index).digest for index in range(100))
    assert counts == {"subregions": 60, "whole tumour": 20, "tumour-free": 20}


def test_recall_term_keeps_gradient_on_entirely_missed_region():
    target = torch.zeros(1, len(TARGET_CHANNELS), 32, 32, 32)
    target[:, TARGET_CHANNELS.index(Channel.CAVITY), :6, :6, :6] = 1
    gradients = []
    for recall in (0, 0.1):
        logits = torch.full((1, 1, 32, 32, 32), -15.0, requires_grad=True)
        objective = Objective(Loss(heads=(1, 0, 0, 0), recall=recall), [Channel.CAVITY])
        objective([logits] * 4, target, torch.ones(1, len(TARGET_CHANNELS), dtype=torch.bool)).backward()
        gradients.append(logits.grad.sum().item())
    assert gradients[1] < 5 * gradients[0] < 0


def test_widened_network_keeps_its_function_and_gains_cavity_output():
    narrow = PRESETS["compact"].model_copy(
        update={"widths": (4, 4, 8, 8), "heads": 2, "scff": False, "mfi": False}
    )
    wide = narrow.model_copy(update={"widths": (4, 6, 12, 16), "cavity": True})
    torch.manual_seed(0)
    source, widened, image = CFCINet(narrow), CFCINet(wide), torch.randn(2, 4, 32, 32, 32)
    for module in source.modules():
        module.momentum = 1  # BatchNorm takes the statistics of one pass, under which every level matters
    source(image)
    widened.load_state_dict(widen_weights(source.state_dict(), narrow, wide))
    expected, logits = (network.eval()(image)[0] for network in (source, widened))
    assert torch.allclose(logits[:, :3], expected, atol=1e-3)
    assert (logits[:, wide.output_channels.index(Channel.CAVITY)] == -3).all()
    with pytest.raises(CfciError, match="no smaller"):
        widen_weights(widened.state_dict(), wide, narrow)
