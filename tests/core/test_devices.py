"""Device, driver and file system failures, injected by monkeypatching. No test here needs a GPU."""

import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cfci_core import nvidia, tensors
from cfci_core.cases.options import Options
from cfci_core.cases.protocol import Protocol
from cfci_core.discovery.layout import find_case
from cfci_core.errors import CfciError
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Grid, Volume, resample
from cfci_core.inference.segmenter import Segmenter
from cfci_core.inference.tta import Inferer
from cfci_core.models import device
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.layers import StridedStemConv3d, compute_attention, compute_padded_attention
from cfci_core.preprocess.normalise import normalise
from cfci_core.train import augment, optimise, surgery
from cfci_core.train.data import TrainingData
from cfci_core.train.loop import Trainer
from cfci_core.train.loss import Objective
from cfci_core.train.patches import PatchDataset
from cfci_core.train.recipe import Augmentation, load_recipe
from cfci_core.train.runs import run_training
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.targets import TARGET_CHANNELS
from cfci_core.train.task import TumourTask
from cfci_core.transforms import build_rigid_transform
from cfci_core.workflows.batch import BatchRunner
from tests.builders import SMALL_CASE, read_csv_rows


@pytest.fixture
def mock_gpu_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device._probe_device.cache_clear()
    yield
    device._probe_device.cache_clear()


def simulate_old_driver(monkeypatch):
    """Make CUDA initialisation fail, and return the expected fragment of the error message."""

    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    return "driver on your system is too old"


def simulate_missing_kernels(monkeypatch):
    """Make CUDA kernel launches fail, and return the expected fragment of the error message."""

    def mock_ones(*shape, original_function=torch.ones, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore")
        return original_function(*shape, **kwargs)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", mock_ones)
    return "no kernel image"


@pytest.mark.usefixtures("mock_gpu_count")
@pytest.mark.parametrize("simulate_fault", [simulate_old_driver, simulate_missing_kernels])
def test_detected_but_unusable_gpu_falls_back_to_cpu(monkeypatch, simulate_fault):
    expected_message = simulate_fault(monkeypatch)
    segmenter = Segmenter()
    assert (segmenter.device.type, expected_message in segmenter.cpu_fallback_reason) == ("cpu", True)
    with pytest.raises(CfciError, match=expected_message):
        Segmenter(device="cuda")


@pytest.mark.usefixtures("mock_gpu_count")
def test_doctor_recommends_compatible_torch_build_for_old_driver(monkeypatch, cfci):
    simulate_old_driver(monkeypatch)
    monkeypatch.setattr(nvidia, "detect_first_gpu", lambda: nvidia.GpuInfo("RTX 3090", 535, 8.6))
    output = cfci("doctor")
    assert ("too old" in output, "whl/cu126" in output) == (True, True)


@pytest.mark.parametrize(
    ("query_results", "expected_build", "expected_advice"),
    [
        (("GTX 1080", "580.65", "6.1"), "cu126", "whl/cu126"),
        (("V100", "550.54.15", "7.0"), "cu126", "whl/cu126"),
        (("RTX 4090", "581.15", "8.9"), "cu132", "whl/cu132"),
        (("RTX 5090", "572.16", "12.0"), None, "Update it to 580"),
        (("T4", "470.82", ""), None, "Update it to 52"),
        (("K80", "470.82", "3.7"), None, "too old"),
    ],
)
def test_torch_build_and_advice_match_gpu_and_driver(
    monkeypatch, query_results, expected_build, expected_advice
):
    monkeypatch.setattr(
        nvidia,
        "_query_nvidia_smi",
        dict(zip(("name", "driver_version", "compute_cap"), query_results, strict=True)).get,
    )
    monkeypatch.setattr(sys, "platform", "win32")
    gpu = nvidia.detect_first_gpu()
    assert (nvidia.select_torch_build(gpu), expected_advice in nvidia.format_gpu_advice(gpu, None)) == (
        expected_build,
        True,
    )


@pytest.mark.parametrize(
    "error_message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "GET was unable to find an engine to execute this computation",
        "Invalid buffer size: 9.1 GB",
    ],
)
def test_every_out_of_memory_message_falls_back_to_cpu(monkeypatch, error_message):
    def raise_out_of_memory(*args):
        raise RuntimeError(error_message)

    def mock_logits(inferer, normalised, protocol):
        return (
            torch.zeros(len(inferer.network.config.output_channels))
            if inferer.device.type == "cpu"
            else raise_out_of_memory()
        )

    segmenter, used_devices = Segmenter(device="cpu"), []
    segmenter.predictor.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", raise_out_of_memory)
    monkeypatch.setattr(segmenter.predictor.network, "to", used_devices.append)
    monkeypatch.setattr(Inferer, "compute_logits", mock_logits)
    with device.set_cudnn_benchmark(True):
        segmenter.predictor.warm_up()
        assert torch.backends.cudnn.benchmark
    assert [used_device.type for used_device in used_devices] == ["cuda", "cpu"]


class SingleDeviceMode(TorchDispatchMode):
    """Fails any operation that mixes devices, and counts the operations that are not views.

    The meta device substitutes for a GPU. Like a GPU, it then accepts no CPU operand except a scalar.
    """

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        input_tensors = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim
        ]
        assert len({tensor.device.type for tensor in input_tensors}) < 2 or "copy" in str(function), function
        self.call_count += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe_name", ["compact", "paper"])
def test_training_step_keeps_all_tensors_on_device(monkeypatch, recipe_name):
    recipe, head_dim_remainders = load_recipe(recipe_name, ['optimiser.kind = "muon"']), set()
    original_attention = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, *args, **kwargs: (
            head_dim_remainders.add(q.shape[-1] % 8) or original_attention(q, *args, **kwargs)
        ),
    )
    network, patch_shape = CFCINet(recipe.network).to("meta"), (recipe.sampling.patch,) * 3
    weight_tensors = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    batch_shape = (2, len(TARGET_CHANNELS))
    objective = Objective(recipe.loss, recipe.network.output_channels)
    image, target, is_known = (
        torch.empty(shape, device="meta")
        for shape in ((2, 4, *patch_shape), (*batch_shape, *patch_shape), batch_shape)
    )
    with SingleDeviceMode() as dispatch_mode:
        objective(network(image, supervise=True), target, is_known.bool()).backward()
        muon = optimise.Muon(weight_tensors, 1e-3, 0.01)
        muon.step()
        dispatch_mode.call_count = 0
        muon.step()
    assert head_dim_remainders == {0}
    assert (
        dispatch_mode.call_count
        < 50 * len({weight.shape for weight in weight_tensors})
        < 25 * len(weight_tensors)
    )


def test_normalise_falls_back_to_cpu_when_gpu_is_out_of_memory(monkeypatch, demo_case):
    def mock_zeros(*shape, original_function=torch.zeros, **kwargs):
        if kwargs.get("device") == torch.device("cuda"):
            raise torch.OutOfMemoryError
        return original_function(*shape, **kwargs)

    monkeypatch.setattr(torch, "zeros", mock_zeros)
    actual, expected = (
        normalise(demo_case, Protocol(), torch.device(device_name)).image for device_name in ("cuda", "cpu")
    )
    assert torch.equal(actual, expected)


def test_augmentations_stay_on_device_without_host_synchronisation(tmp_path, monkeypatch):
    """Reading a value from the meta device raises, so any device-to-host transfer fails the test."""
    for module in (augment, surgery):  # the meta device has no random generator
        monkeypatch.setattr(module, "sample_white_noise", lambda reference, generator: reference)
    recipe = load_recipe(SMALL_CASE.parent / "tiny.toml")
    (case,) = (
        TrainingData([find_case(SMALL_CASE)], fold_count=1, cache_directory=tmp_path, insist=True)
        .split(recipe.protocol)
        .training
    )
    probabilities = {name: 0.6 for name in Augmentation.model_fields if name not in ("flip", "elastic")}
    augmented_recipe = recipe.with_overrides({"augmentation": probabilities, "sampling": {"batch": 16}})
    cases = [
        replace(case, thick_slices=False, low_grade=False, has_parts=has_parts) for has_parts in (True, False)
    ]
    patches = PatchDataset(cases, augmented_recipe, device=torch.device("meta"))
    with SingleDeviceMode():
        assert {tensor.device.type for tensor in patches[0]} == {"meta"}


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, -1, 1), (0.7, 1.3, 3)])
@pytest.mark.parametrize("degrees", [0, 17])
def test_tensor_resampling_matches_array_resampling(spacing, degrees):
    values = np.random.default_rng(0).random((20, 22, 24), np.float32)
    source_grid = Grid(values.shape, np.eye(4))
    transform = build_rigid_transform(
        np.zeros(3), np.array([-2, 12 - 9 * spacing[1], 1]), np.array([degrees, 0, degrees / 2])
    )
    target_grid = Grid((25, 18, 9), transform @ np.diag([*spacing, 1]))
    for data in (values, values > 0.5):
        actual = tensors.resample(torch.from_numpy(data), source_grid, target_grid, 1).numpy()
        assert (
            np.isclose(actual, resample(Volume(data, source_grid), target_grid, fill=1), atol=1e-4).mean()
            > 0.999
        )
    assert np.allclose(
        tensors.downsample_by_two(torch.from_numpy(values[1:])),
        Volume(values, source_grid).crop(np.s_[1:20, 0:22, 0:24]).average_pool(2).data,
    )


def test_padded_attention_cell_convolution_and_batched_muon_match_references():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 8, 50, 12)
    assert torch.allclose(compute_padded_attention(q, k, v), compute_attention(q, k, v), atol=1e-5)
    conv, scan = StridedStemConv3d(8), torch.randn(2, 1, 6, 8, 10)
    assert torch.allclose(conv.forward_space_to_depth(scan), conv(scan), atol=1e-5)
    batched_weights = [torch.randn(8, 4, 3, 3, 3, requires_grad=True) for _ in range(3)]
    separate_weights = [weight.detach().clone().requires_grad_() for weight in batched_weights]
    for batched_weight, separate_weight in zip(batched_weights, separate_weights, strict=True):
        batched_weight.grad = separate_weight.grad = torch.randn_like(batched_weight)
    for weights in (batched_weights, *([weight] for weight in separate_weights)):
        optimise.Muon(weights, 0.1, 0.01).step()
    assert torch.allclose(torch.stack(batched_weights), torch.stack(separate_weights), atol=1e-5)


def test_training_survives_float16_overflow_and_unwritable_log(monkeypatch, tmp_path):
    recipe = load_recipe(SMALL_CASE.parent / "tiny.toml", ["budget.steps = 3"])
    task = TumourTask(
        recipe,
        TrainingData([find_case(SMALL_CASE)], fold_count=1, cache_directory=tmp_path, insist=True)
        .split(recipe.protocol)
        .training,
    )
    original_forward = task.forward

    def forward_with_overflow(network, image):
        is_autocast = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False):
            return [
                logits * torch.inf if is_autocast else logits for logits in original_forward(network, image)
            ]

    monkeypatch.setattr(task, "get_precision", lambda device: torch.float16)
    monkeypatch.setattr(task, "forward", forward_with_overflow)
    (tmp_path / "run" / "log.csv").mkdir(parents=True)
    trainer = Trainer(task, RuntimeConfig(torch.device("cpu")))
    run_training(tmp_path / "run", trainer, lambda step: None)
    assert (trainer.precision, np.isfinite([step.loss for step in trainer.log]).tolist()) == (
        torch.float32,
        [True] * 3,
    )


def test_two_array_tasks_split_cohort_and_write_one_table(tmp_path):
    for index in range(4):
        shutil.copytree(SMALL_CASE, tmp_path / "cases" / f"c{index}")
    command = [
        sys.executable,
        "-m",
        "cfci_core",
        "segment",
        tmp_path / "cases",
        "-o",
        tmp_path / "out",
        "--insist",
    ]
    processes = [
        subprocess.Popen(
            command,
            env=os.environ
            | {"SLURM_ARRAY_TASK_ID": task_id, "SLURM_ARRAY_TASK_COUNT": "2", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for task_id in "12"
    ]
    result_lines = [
        [line for line in process.communicate()[0].splitlines() if line.endswith(" mL")]
        for process in processes
    ]
    assert (
        [process.returncode for process in processes],
        all(result_lines),
        sum(map(len, result_lines)),
    ) == ([0, 0], True, 4)
    assert [row["status"] for row in read_csv_rows(tmp_path / "out" / "volumes.csv")] == ["automatic"] * 4


def test_concurrent_batch_matches_single_case_results(
    segmenter, result, demo_directory, other_directory, tmp_path
):
    sources, thread_count = (
        [find_case(case_directory) for case_directory in (demo_directory, other_directory)],
        torch.get_num_threads(),
    )
    torch.set_num_threads(2)
    try:
        demo_outcome, other_outcome = BatchRunner(segmenter, ResultsDirectory(tmp_path), Options()).run(
            sources
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
    assert demo_outcome.record.regions["WT"].volume_ml == pytest.approx(
        np.count_nonzero(result.labels) / 1000, rel=1e-3
    )
    assert other_outcome.record.regions["WT"].side == "right"
