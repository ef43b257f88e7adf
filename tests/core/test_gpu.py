"""Tests that need a CUDA GPU."""

import numpy as np
import pytest
import torch

from cfci_core import labels
from cfci_core.cases.options import Options
from cfci_core.cases.protocol import AUTHORS_PROTOCOL
from cfci_core.discovery.layout import find_case
from cfci_core.inference.segmenter import Segmenter
from cfci_core.measure.scores import compute_dice
from cfci_core.models.card import ModelCard
from cfci_core.models.weights import Model
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import PRESETS
from cfci_core.preprocess.prepare import prepare
from cfci_core.train.data import TrainingData
from cfci_core.train.loop import Trainer
from cfci_core.train.patches import PatchDataset
from cfci_core.train.recipe import load_recipe
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.task import TumourTask
from cfci_core.workflows.loading import open_case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHORT_RUN_SETTINGS = ["sampling.patch = 64", "budget.steps = 14", "optimiser.rate = 1e-3"]


@pytest.fixture(scope="module")
def training_cases(demo_directory, tmp_path_factory):
    data = TrainingData(
        [find_case(demo_directory)], fold_count=1, cache_directory=tmp_path_factory.mktemp("cache")
    )
    return data.split(load_recipe("gpu").protocol).training


@pytest.fixture
def cuda_graph_config(monkeypatch):
    """A runtime configuration that captures CUDA graphs but skips `torch.compile`, which takes minutes."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    return RuntimeConfig(CUDA, is_compiled=True)


def run_training(trainer, state_path, on_save=lambda: None):
    """Run `trainer`, and return the loss of every logged step."""
    trainer.run(state_path, lambda step: None, on_save)
    return [step.loss for step in trainer.log]


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fixture_name", ["demo_directory", "real_directory", "clinical_directory"])
def test_gpu_labels_match_cpu_labels(request, segmenter, fixture_name, precision):
    case, options, gpu_segmenter = (
        open_case(request.getfixturevalue(fixture_name)),
        Options(allow_missing=True),
        Segmenter(),
    )
    gpu_segmenter.predictor.precision = precision
    actual, expected = (
        device_segmenter.segment(case, options) for device_segmenter in (gpu_segmenter, segmenter)
    )
    assert (actual.origin.device, actual.origin.warnings) == ("cuda:0", expected.origin.warnings)
    assert compute_dice(actual.labels > 0, expected.labels > 0) > 0.99
    assert (actual.labels == expected.labels)[
        labels.compute_region_mask(expected.labels, labels.Region.WT)
    ].mean() > 0.985


def test_paper_preset_gpu_logits_match_cpu_logits(demo_case):
    torch.manual_seed(0)
    network = CFCINet(PRESETS["paper"].model_copy(update={"token_grid": 8}))
    protocol = AUTHORS_PROTOCOL.model_copy(update={"window": 64, "overlap": 0})
    model = Model(
        ModelCard(name="", network=network.config, protocol=protocol, parameters=0), network.state_dict()
    )
    gpu_segmenter, cpu_segmenter, normalised = (
        Segmenter(model),
        Segmenter(model, device="cpu"),
        prepare(demo_case).normalise_for(protocol),
    )
    cpu_segmenter.predictor.precision = torch.float32
    actual, expected = (
        torch.stack(
            [
                *segmenter.predictor.predict_normalised(
                    normalised, protocol, lambda fraction: None
                ).logits.values()
            ]
        ).cpu()
        for segmenter in (gpu_segmenter, cpu_segmenter)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_cuda_out_of_memory_falls_back_to_cpu(demo_case, result):
    segmenter = Segmenter()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_allocated() + 5e7) / torch.cuda.mem_get_info()[1]
    )
    try:
        fallback_result = segmenter.segment(demo_case)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (
        fallback_result.origin.device,
        compute_dice(fallback_result.labels > 0, result.labels > 0) > 0.999,
    ) == ("cpu", True)


def test_gpu_patches_match_cpu_patches(training_cases):
    """White noise is disabled, because each device has a different random number generator."""
    recipe = load_recipe(
        "gpu",
        ["sampling.patch = 64", "sampling.batch = 24", "augmentation.noise = 0", "augmentation.scalp = 0"],
    )
    actual, expected = (PatchDataset(training_cases, recipe, device=device)[0] for device in (CUDA, CPU))
    assert (actual.image.cpu() - expected.image).abs().mean() < 1e-3
    assert (actual.target.cpu() != expected.target).float().mean() < 1e-4


def test_cuda_graph_losses_match_eager_losses(training_cases, tmp_path, cuda_graph_config):
    recipe = load_recipe("gpu", SHORT_RUN_SETTINGS)
    cuda_graph_losses = run_training(
        Trainer(TumourTask(recipe, training_cases), cuda_graph_config), tmp_path / "a.pt"
    )
    assert cuda_graph_losses == pytest.approx(
        run_training(Trainer(TumourTask(recipe, training_cases), RuntimeConfig(CUDA)), tmp_path / "b.pt"),
        rel=0.02,
    )


def test_nonfinite_cuda_graph_step_leaves_weights_unchanged(training_cases, cuda_graph_config):
    task = TumourTask(load_recipe("gpu", SHORT_RUN_SETTINGS), training_cases)
    trainer, batch = Trainer(task, cuda_graph_config), task.build_dataset()[0]
    assert np.isfinite([trainer.train_step(batch, 1e-3) for _ in range(6)]).all()
    state_before = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    assert np.isnan(trainer.train_step(batch._replace(image=batch.image * np.nan), 0.01))
    assert all(torch.equal(state_before[name], value) for name, value in trainer.network.state_dict().items())


@pytest.mark.parametrize("devices", [(CUDA, CPU), (CPU, CUDA)])
def test_training_resumes_on_different_device(training_cases, tmp_path, devices):
    def raise_interrupt():
        raise KeyboardInterrupt

    recipe = load_recipe("gpu", [SHORT_RUN_SETTINGS[0], "budget.steps = 3"])
    first_trainer, second_trainer = (
        Trainer(TumourTask(recipe, training_cases), RuntimeConfig(device, save_interval_seconds=0))
        for device in devices
    )
    with pytest.raises(KeyboardInterrupt):
        run_training(first_trainer, tmp_path / "state.pt", raise_interrupt)
    losses = run_training(second_trainer, tmp_path / "state.pt")
    assert (losses[0], np.isfinite(losses).tolist()) == (first_trainer.log[0].loss, [True] * 3)


def test_gpu_without_bfloat16_trains_in_float16(training_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    trainer = Trainer(
        TumourTask(load_recipe("gpu", [SHORT_RUN_SETTINGS[0], "budget.steps = 60"]), training_cases),
        RuntimeConfig(CUDA),
    )
    losses = run_training(trainer, tmp_path / "state.pt")
    assert (trainer.precision, np.nanmean(losses[-10:]) < np.nanmean(losses[:10])) == (torch.float16, True)
