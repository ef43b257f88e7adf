import errno
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cfci_core.cases.options import Options
from cfci_core.discovery.layout import find_case
from cfci_core.errors import CfciError
from cfci_core.labels import Channel
from cfci_core.modality import CHANNELS
from cfci_core.models import registry
from cfci_core.models.card import read_card
from cfci_core.models.weights import Model, average_models, load_auxiliary_model, load_model
from cfci_core.train import augment, cache, loop
from cfci_core.train.data import TrainingData
from cfci_core.train.loop import Step, Trainer
from cfci_core.train.loss import Objective
from cfci_core.train.optimise import get_learning_rate, orthogonalise_matrices
from cfci_core.train.patches import PatchDataset
from cfci_core.train.recipe import Augmentation, Loss, load_recipe
from cfci_core.train.runtime import RuntimeConfig, configure_runtime
from cfci_core.train.split import read_same_patients, split_fold
from cfci_core.train.targets import TARGET_CHANNELS
from cfci_core.train.task import TumourTask
from tests.builders import SMALL_CASE, add_simulated_skull, save_case

TINY_RECIPE_TOML = """
base = "compact"
[network]
widths = [4, 4, 8, 8]
heads = 2
dropout = true
[sampling]
patch = 32
batch = 2
[budget]
steps = 30
"""
REGION_CHANNELS = (Channel.ET, Channel.TC, Channel.WT)
WT_INDEX = TARGET_CHANNELS.index(Channel.WT)
CPU_CONFIG = RuntimeConfig(torch.device("cpu"))
pytestmark = pytest.mark.usefixtures("cached_forward_passes")


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    (directory / "tiny.toml").write_text(TINY_RECIPE_TOML, "utf-8-sig")
    return directory


@pytest.fixture(scope="module")
def recipe(training_directory):
    return load_recipe(training_directory / "tiny.toml")


@pytest.fixture(scope="module")
def split(training_directory, recipe, demo_directory, other_directory):
    return TrainingData(
        [find_case(demo_directory)],
        [find_case(other_directory)],
        cache_directory=training_directory / "cache",
    ).split(recipe.protocol)


@pytest.fixture(scope="module")
def common_arguments(training_directory, split, demo_directory):
    return [
        demo_directory,
        "--recipe",
        training_directory / "tiny.toml",
        "--cache",
        training_directory / "cache",
        "--device",
        "cpu",
    ]


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("optimiser.rte = 1", "optimiser.rte: unknown key"),
        ("network.mfl = false", "network.mfl: unknown key"),
        ("network.encoders = 1", "SCFF and MFI require encoders = 4"),
        ('network.preset = "big"', "choose from paper, compact"),
        ("sampling.patch = 96", "token_grid"),
        ("budget.steps = -1", "budget.steps"),
    ],
)
def test_recipe_error_names_invalid_key(setting, expected_message):
    with pytest.raises(CfciError, match=expected_message):
        load_recipe("paper", [setting])


def test_last_override_of_recipe_key_takes_precedence():
    assert load_recipe("paper", ["seed=1", "seed = 2"]).seed == 2


def test_learning_rate_schedule_matches_paper():
    settings = load_recipe("paper").optimiser
    learning_rates = [get_learning_rate(epoch / 200, settings) for epoch in (2.5, 5, 40, 120, 200)]
    assert learning_rates == pytest.approx([5e-4, 1e-3, 1e-3, 5.005e-4, 1e-6])


def test_muon_orthogonalisation_equalises_singular_values():
    torch.manual_seed(0)
    wide_matrix = torch.randn(1, 16, 200) * torch.logspace(0, -1.3, 16)[:, None]
    singular_values = torch.cat(
        [
            torch.linalg.svdvals(matrix)
            for matrix in orthogonalise_matrices([wide_matrix, 50 * wide_matrix[..., :90].mT])
        ]
    )
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25


def test_identity_warp_equals_centre_crop():
    block = torch.randn(2, 12, 14, 16)
    assert torch.allclose(augment.warp(block, np.eye(3), 8), block[:, 2:10, 3:11, 4:12], atol=1e-4)


def test_warp_rotates_about_centre_and_displaces_in_voxel_units():
    coordinates, rotation = (
        torch.tensor(np.indices((30, 32, 34))).float(),
        augment.sample_linear_transform(np.random.default_rng(0), 30, 0.2),
    )
    centre, displacement = np.array([14, 15.5, 18]), np.zeros((3, 3, 3, 3))
    displacement[:, 1, 1, 1] = (1, -2, 3)
    warped = augment.warp(coordinates, rotation, 9, centre, displacements=displacement).numpy()
    assert warped[:, 4, 4, 4] == pytest.approx(centre + displacement[:, 1, 1, 1], abs=1e-3)
    assert warped[:, 8, 0, 5] == pytest.approx(centre + rotation @ (4, -4, 1), abs=1e-3)


def test_identity_warp_matches_unwarped_patch_beyond_brain_bounds(recipe, split):
    large_patch_recipe = recipe.with_overrides({"sampling": {"patch": 176}})
    baseline, warped = (
        PatchDataset(
            split.training, with_only_augmentations(large_patch_recipe, warp=probability, degrees=0, zoom=0)
        )._build_sample(0)
        for probability in (0, 1)
    )
    assert torch.equal(baseline.target, warped.target)
    assert torch.allclose(baseline.image, warped.image, atol=1e-3)


def test_per_patch_dice_loss_penalises_missed_small_tumour():
    target = torch.zeros(2, len(TARGET_CHANNELS), 32, 32, 32)
    target[0], target[1, :, :10, :10, :10] = 1, 1
    logits = torch.stack([torch.full((len(REGION_CHANNELS), 32, 32, 32), value) for value in (9.0, -9.0)])
    pooled_loss, per_patch_loss = (
        Objective(Loss(per_patch=per_patch_weight, heads=(1, 0, 0, 0)), REGION_CHANNELS)(
            [logits] * 4, target, torch.ones(target.shape[:2], dtype=bool)
        )
        for per_patch_weight in (0, 1)
    )
    assert per_patch_loss - pooled_loss == pytest.approx(0.4, abs=0.02)


def test_labels_stay_aligned_with_scans_under_all_augmentations(recipe, split):
    augmentation_names = (
        "warp",
        "gamma",
        "bias_field",
        "blur",
        "noise",
        "thick_slices",
        "misalign",
        "scalp",
        "elastic",
    )
    augmented_recipe = recipe.with_overrides(
        {
            "augmentation": dict.fromkeys(augmentation_names, 1) | {"missing_scan": 0},
            "sampling": {"near_tumour": 1},
        }
    )
    patches = PatchDataset(split.training, augmented_recipe)
    batches = [patches[step] for step in range(4)]
    t1ce, et_mask = (
        torch.cat([batch.image[:, 2] for batch in batches]),
        torch.cat([batch.target[:, 0] for batch in batches]) > 0,
    )
    assert t1ce[et_mask].mean() > t1ce[~et_mask].mean() + 2
    assert torch.equal(patches[2].image, batches[2].image)


def with_only_augmentations(recipe, **overrides):
    disabled_augmentations = Augmentation(flip=False, intensity=0).model_dump()
    return recipe.with_overrides(
        {"augmentation": disabled_augmentations | overrides, "sampling": {"near_tumour": 1, "batch": 6}}
    )


def test_faint_enhancement_keeps_et_label_and_no_enhancement_removes_it(recipe, split):
    baseline, faint, non_enhancing = (
        PatchDataset(split.training, with_only_augmentations(recipe, **overrides))[0]
        for overrides in ({}, {"faint_enhancement": 1}, {"no_enhancement": 1})
    )
    et_mask = baseline.target[:, 0] > 0
    full_contrast, faint_contrast, residual_contrast = (
        (batch.image[:, 2] - batch.image[:, 0])[et_mask].mean() for batch in (baseline, faint, non_enhancing)
    )
    assert 1.2 < faint_contrast < 0.9 * full_contrast  # voxels labelled ET still enhance visibly
    assert residual_contrast < 0.1 * full_contrast
    assert torch.equal(faint.target, baseline.target)
    assert (
        non_enhancing.target[:, 0].sum(),
        torch.equal(non_enhancing.target[:, 1:], baseline.target[:, 1:]),
    ) == (0, True)


@pytest.mark.parametrize("key", ["tumour_contrast", "coarse_scans"])
def test_appearance_augmentations_change_image_and_preserve_labels(recipe, split, key):
    baseline, augmented = (
        PatchDataset(split.training, with_only_augmentations(recipe, **{key: probability}))[0]
        for probability in (0, 1)
    )
    assert torch.equal(baseline.target, augmented.target)
    assert 0.7 < np.corrcoef(baseline.image.flatten(), augmented.image.flatten())[0, 1] < 0.999


@pytest.mark.parametrize("key", ["bright_cortex", "white_matter_disease"])
def test_hyperintensity_augmentations_apply_only_outside_tumour(recipe, split, key):
    large_patch_recipe = recipe.with_overrides({"sampling": {"patch": 80}})
    baseline, augmented = (
        PatchDataset(split.training, with_only_augmentations(large_patch_recipe, **{key: probability}))[0]
        for probability in (0, 1)
    )
    flair_difference, tumour_mask = (
        (augmented.image - baseline.image)[:, CHANNELS.index("FLAIR")],
        baseline.target[:, WT_INDEX] > 0,
    )
    assert torch.equal(baseline.target, augmented.target)
    assert (flair_difference[~tumour_mask] > 0.4).sum() > 500
    assert flair_difference[tumour_mask].abs().max() < 1e-4


@pytest.mark.parametrize("fixed_norm_fraction", [0, 1])
def test_fixed_norms_freezes_batch_norm_statistics(recipe, split, fixed_norm_fraction):
    trainer = Trainer(
        TumourTask(
            recipe.with_overrides({"optimiser": {"fixed_norms": fixed_norm_fraction}}), split.training
        ),
        CPU_CONFIG,
    )
    trainer.log.append(Step(1, 1, 0.5, 0, 1, 0))
    buffers_before = [buffer.clone() for buffer in trainer.network.buffers()]
    trainer.train_step(PatchDataset(split.training, recipe)[0], 1e-3)
    assert all(map(torch.equal, buffers_before, trainer.network.buffers())) == bool(fixed_norm_fraction)


def test_training_step_compiles_without_graph_breaks(recipe, split, monkeypatch):
    """A graph break would forfeit most of the GPU speedup of `--compile`."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    small_recipe = recipe.with_overrides(
        {"network": {"mfi": False, "encoders": 1, "scff": False}, "loss": {"per_patch": 0.5}}
    )
    batch = PatchDataset(split.training, small_recipe)[0]
    eager_loss, compiled_loss = (
        Trainer(
            TumourTask(small_recipe, split.training), replace(CPU_CONFIG, is_compiled=is_compiled)
        ).train_step(batch, 0)
        for is_compiled in (False, True)
    )
    assert compiled_loss == pytest.approx(eager_loss, rel=1e-4)


def test_checkpoint_save_on_full_disk_preserves_previous_state(tmp_path, recipe, split, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    def run_one_step():
        trainer = Trainer(TumourTask(recipe, split.training), replace(CPU_CONFIG, save_interval_seconds=0))
        trainer.run(tmp_path / "state.pt", lambda step: None, raise_interrupt)

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(KeyboardInterrupt):
        run_one_step()
    with monkeypatch.context() as patch, pytest.raises(CfciError, match="No space left"):
        patch.setattr(os, "fsync", raise_disk_full)
        run_one_step()
    with pytest.raises(KeyboardInterrupt):
        run_one_step()
    assert [len(torch.load(path)["log"]) for path in tmp_path.glob("*.pt")] == [2]


def test_every_batch_supervises_subregions_but_wt_only_cases_do_not(recipe, split):
    wt_only_case = replace(split.validation[0], has_parts=False)
    mixed_recipe = recipe.with_overrides(
        {"augmentation": {"missing_scan": 0}, "sampling": {"whole_tumour_share": 0.4}}
    )
    patches = PatchDataset([*split.training, wt_only_case], mixed_recipe)
    is_known = torch.stack([patches[step].is_known for step in range(10)])
    wt_only_is_known = PatchDataset([wt_only_case], mixed_recipe)[0].is_known
    for channel_index in map(TARGET_CHANNELS.index, (Channel.ET, Channel.TC)):
        is_supervised = is_known[..., channel_index]
        assert (is_supervised.any(1).all(), is_supervised.sum()) == (True, 12)
        assert not wt_only_is_known[:, channel_index].any()


def test_cyst_augmentation_darkens_flair_only_inside_tumour(recipe, split):
    wt_only_cases = [replace(split.training[0], has_parts=False)]
    baseline, cystic = (
        PatchDataset(wt_only_cases, with_only_augmentations(recipe, cyst=probability))[0]
        for probability in (0, 1)
    )
    flair_difference, tumour_mask = (
        (cystic.image - baseline.image)[:, CHANNELS.index("FLAIR")],
        baseline.target[:, WT_INDEX] > 0,
    )
    assert (flair_difference[tumour_mask].mean() < -1, flair_difference[~tumour_mask].any()) == (True, False)


def test_modality_dropout_leaves_supported_scan_subset(recipe, split):
    case_without_t2 = replace(split.training[0], modalities=("T1", "T1ce", "FLAIR"))
    patches = PatchDataset(
        [case_without_t2], with_only_augmentations(recipe, missing_scan=1, missing_scans=0.4)
    )
    is_channel_present = torch.cat([patches[step].image for step in range(6)]).flatten(2).any(2)
    assert (
        is_channel_present[:, CHANNELS.index("FLAIR")].all(),
        is_channel_present[:, CHANNELS.index("T2")].any(),
    ) == (True, False)
    assert set(is_channel_present.sum(1).tolist()) == {1, 2, 3}


def test_cache_is_rebuilt_after_preprocessing_change_or_file_deletion(tmp_path, recipe, monkeypatch):
    def ensure_cache_entry():
        return cache.load_cached_case(
            find_case(SMALL_CASE), recipe.protocol, tmp_path, Options(insist=True)
        ).directory

    first_directory = ensure_cache_entry()
    (first_directory / "points.npy").unlink()
    assert (ensure_cache_entry(), (first_directory / "points.npy").exists()) == (first_directory, True)
    monkeypatch.setattr(
        registry, "list_auxiliary_models", lambda: {"brain-mask": registry.locate_model("default")}
    )
    monkeypatch.setattr(cache, "compute_preprocessing_digest", cache.compute_preprocessing_digest.__wrapped__)
    assert ensure_cache_entry() != first_directory


def test_loss_without_t1ce_has_gradient_only_for_wt():
    head_logits = [torch.randn(1, 3, size, size, size, requires_grad=True) for size in (16, 4, 2, 1)]
    target = torch.ones(1, len(TARGET_CHANNELS), 16, 16, 16)
    is_known = torch.tensor([[channel not in (Channel.ET, Channel.TC) for channel in TARGET_CHANNELS]])
    Objective(Loss(), REGION_CHANNELS)(head_logits, target, is_known).backward()
    assert head_logits[0].grad.abs().sum((0, 2, 3, 4)).bool().tolist() == [False, False, True]


def test_nonfinite_step_leaves_weights_unchanged(recipe, split):
    trainer, batch = (
        Trainer(TumourTask(recipe, split.training), CPU_CONFIG),
        PatchDataset(split.training, recipe)[0],
    )
    state_before = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    assert np.isnan(trainer.train_step(batch._replace(image=batch.image * np.nan), 0.01))
    assert all(torch.equal(state_before[name], value) for name, value in trainer.network.state_dict().items())


@pytest.mark.parametrize("recipe_name", ["paper", "compact"])
def test_loss_decreases_in_mixed_precision_for_both_recipes(split, recipe_name):
    overrides = [f"sampling.patch = {32 if recipe_name == 'paper' else 48}", "network.widths = [2, 2, 4, 24]"]
    recipe = load_recipe(
        recipe_name, overrides + ["network.token_grid = 4", "protocol.window = 32"] * (recipe_name == "paper")
    )
    trainer = Trainer(TumourTask(recipe, split.training), CPU_CONFIG)
    trainer.precision = torch.bfloat16
    batch = PatchDataset(split.training, recipe)[0]
    losses = [trainer.train_step(batch, 3e-3) for _ in range(4)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("patch_size", [32, 48])
def test_default_precision_gradients_match_float32(recipe, split, patch_size):
    recipe = recipe.with_overrides({"sampling": {"patch": patch_size}, "network": {"dropout": False}})
    default_trainer, float32_trainer = (
        Trainer(TumourTask(recipe, split.training), CPU_CONFIG) for _ in range(2)
    )
    float32_trainer.precision = torch.float32
    for trainer in (default_trainer, float32_trainer):
        trainer.train_step(PatchDataset(split.training, recipe)[0], 0)
    for parameter, float32_parameter in zip(
        default_trainer.network.parameters(), float32_trainer.network.parameters(), strict=True
    ):
        if parameter.shape[2:] == (3, 3, 3):
            assert (
                torch.cosine_similarity(parameter.grad.flatten(), float32_parameter.grad.flatten(), 0, 1e-30)
                > 0.75
            )


def test_duplicates_and_time_points_of_one_patient_are_in_same_fold(split):
    first_case, second_case = split.training[0], split.validation[0]
    renamed_copy = replace(first_case, source=replace(first_case.source, name="copy"), digest="0")
    assert {len(partition) for partition in split_fold([first_case, second_case, renamed_copy], 0, 2)} == {
        1,
        2,
    }
    visits = [
        replace(case, source=replace(case.source, base_name=f"BraTS-GLI-00005-10{index}"))
        for index, case in enumerate((first_case, second_case))
    ]
    assert {len(partition) for partition in split_fold(visits, 0, 2)} == {0, 2}


def test_same_patient_table_assigns_linked_cases_to_same_fold(tmp_path, split):
    cases = [*split.training, *split.validation]
    (tmp_path / "same.tsv").write_text("clinical\tbrats\ndemo\tother\n")
    assert {len(partition) for partition in split_fold(cases, 0, 2)} == {1}
    assert {
        len(partition) for partition in split_fold(cases, 0, 2, read_same_patients(tmp_path / "same.tsv"))
    } == {0, 2}


def test_patients_seen_by_initial_model_are_excluded_from_validation_folds(split):
    seen_case, unseen_case = split.training[0], split.validation[0]
    validation_folds = [
        split_fold(
            [seen_case, unseen_case], fold_index, 2, training_only_fingerprints=[seen_case.fingerprint]
        )[1]
        for fold_index in range(2)
    ]
    assert validation_folds == [[unseen_case], []]


def test_model_averaging_averages_weights_and_merges_fingerprints():
    first_model = load_model("ablation-full")
    training = first_model.card.training.model_copy(update={"fingerprints": ("A" * 427 + "=",)})
    second_model = Model(
        first_model.card.model_copy(update={"training": training}),
        {name: 3 * weight for name, weight in first_model.weights.items()},
    )
    averaged_model = average_models([first_model, second_model])
    assert torch.allclose(
        averaged_model.weights["head.out.weight"], 2 * first_model.weights["head.out.weight"], rtol=0.01
    )
    assert len(averaged_model.card.training.fingerprints) == len(first_model.card.training.fingerprints) + 1
    with pytest.raises(CfciError, match="network configurations differ"):
        average_models([first_model, load_model("ablation-mfc")])


def test_brain_mask_network_trains_on_masks_exported_by_segment(tmp_path, demo_case, cfci):
    case_directory = save_case(tmp_path / "head", add_simulated_skull(demo_case))
    shutil.copy(demo_case.files.label_path, case_directory / "head_seg.nii.gz")
    cfci("segment", case_directory, "--prepared", "-o", tmp_path / "masks")
    small_run_arguments = (
        "--set",
        "budget.steps=12",
        "--set",
        "patch=48",
        "--set",
        "network.widths=[8,8]",
        "--workers",
        0,
    )
    assert "No case has a brain mask" in cfci(
        "train-helper", "brain-mask", case_directory, "-o", tmp_path, fails=True
    )
    cfci(
        "train-helper",
        "brain-mask",
        case_directory,
        "--brain-masks",
        tmp_path / "masks",
        *small_run_arguments,
        "-o",
        tmp_path,
    )
    losses = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)["loss"]
    assert losses[-3:].mean() < losses[:3].mean()
    assert load_auxiliary_model(tmp_path / "model.safetensors").card.network.widths == (8, 8)


def test_scan_type_network_trains_and_fits_check_thresholds(tmp_path, demo_directory, other_directory, cfci):
    small_run_arguments = ("--set", "budget.steps=3", "--set", "patch=32", "--workers", 0)
    cfci("train-helper", "scan-type", demo_directory, other_directory, *small_run_arguments, "-o", tmp_path)
    card = load_auxiliary_model(tmp_path / "model.safetensors").card
    same_head_features, different_head_features = np.log([0.7, 0.2]), np.log([0.2, 0.7])
    assert (
        card.norms.compute_same_head_logit(same_head_features)
        > 0
        > card.norms.compute_same_head_logit(different_head_features)
    )
    assert card.training.steps == 3


def test_invalid_training_state_file_is_rejected(tmp_path, common_arguments, cfci):
    (tmp_path / "state.pt").write_text("hello")
    assert "is not a training state" in cfci(
        "train", *common_arguments, "--folds", 1, "-o", tmp_path, fails=True
    )


def test_training_case_in_validation_set_is_rejected(tmp_path, demo_directory, common_arguments, cfci):
    shutil.copytree(demo_directory, tmp_path / "new name")
    assert "same patient" in cfci(
        "train", *common_arguments, "--val", tmp_path / "new name", "-o", tmp_path / "r", fails=True
    )


@pytest.mark.parametrize(
    ("core_count", "thread_count", "expected_allocation"), [(1, 1, (1, 0)), (2, 2, (1, 1)), (8, 4, (4, 2))]
)
def test_data_loader_gets_dedicated_core_on_multicore_cpu(
    monkeypatch, core_count, thread_count, expected_allocation
):
    thread_counts = [thread_count]
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    with configure_runtime("cpu", None) as runtime_config:
        assert (thread_counts[-1], runtime_config.worker_count) == expected_allocation
    assert thread_counts[-1] == thread_count


def test_killed_run_resumes_to_identical_weights(tmp_path, common_arguments, demo_directory, cfci):
    command = ["train", *common_arguments, "--folds", 1, "--name", "m", "-o"]
    cfci(*command, tmp_path / "whole")
    thread_environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process_command = [
        sys.executable,
        "-m",
        "cfci_core",
        *map(str, [*command, tmp_path / "cut", "--save-every", 0]),
    ]
    with subprocess.Popen(process_command, env=os.environ | thread_environment) as process:
        while not (tmp_path / "cut/curves.png").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert 0 < len(torch.load(tmp_path / "cut/state.pt")["log"]) < 30
    assert "other settings (seed)" in cfci(*command, tmp_path / "cut", "--set", "seed=1", fails=True)
    cfci(*command, tmp_path / "cut")
    uninterrupted_card, resumed_card = (
        read_card(tmp_path / run_name / "model.safetensors") for run_name in ("whole", "cut")
    )
    assert resumed_card.weights_sha256 == uninterrupted_card.weights_sha256
    losses = np.genfromtxt(tmp_path / "cut/log.csv", delimiter=",", names=True)["loss"]
    assert len(losses) == 30
    assert losses[-8:].mean() < losses[:8].mean()
    assert "TRAINED ON" in cfci("evaluate", demo_directory, "--model", tmp_path / "cut")


def test_distributed_training_splits_steps_across_two_processes(tmp_path, common_arguments):
    launcher_command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",  # selects a free port
        "--local-addr=127.0.0.1",
    ]
    arguments = ["train", *common_arguments, "--folds", 1, "--set", "budget.epochs=12", "-o", tmp_path]
    subprocess.run(
        [*launcher_command, "-m", "cfci_core", *map(str, arguments)],
        check=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None,
    )
    assert read_card(tmp_path / "model.safetensors").training.steps == 3  # 12 patches at 2 × 2 per step


def test_fine_tuning_inherits_weights_and_fingerprints_of_initial_model(tmp_path, common_arguments, cfci):
    cfci("train", *common_arguments, "--folds", 1, "--from", "ablation-full", "--steps", 1, "-o", tmp_path)
    initial_model, fine_tuned_model = load_model("ablation-full"), load_model(tmp_path)
    assert (
        len(fine_tuned_model.card.training.fingerprints) == len(initial_model.card.training.fingerprints) + 1
    )
    assert torch.allclose(
        fine_tuned_model.weights["head.out.weight"], initial_model.weights["head.out.weight"], atol=0.01
    )
    assert (fine_tuned_model.card.training.started_from, fine_tuned_model.card.calibration) == (
        "ablation-full",
        None,
    )


def test_keep_start_interpolates_towards_initial_weights(tmp_path, common_arguments, cfci):
    command = [
        "train",
        *common_arguments,
        "--folds",
        1,
        "--from",
        "ablation-full",
        "--steps",
        2,
        "-o",
        tmp_path,
    ]
    initial_weight, weight_distances = load_model("ablation-full").weights["head.out.weight"].float(), []
    for initial_fraction in (0, 0.75):  # the second run only re-exports the finished model
        cfci(*command, "--set", f"keep_start={initial_fraction}")
        weight_distances.append(
            (load_model(tmp_path).weights["head.out.weight"] - initial_weight).norm().item()
        )
    assert weight_distances[1] / weight_distances[0] == pytest.approx(0.25, abs=0.05)


def test_ablate_writes_table_and_skips_finished_runs(tmp_path, common_arguments, other_directory, cfci):
    command = [
        "ablate",
        *common_arguments,
        "--val",
        other_directory,
        "--table",
        5,
        "--steps",
        2,
        "--seeds",
        2,
        "--repeat",
        "full",
        "-o",
        tmp_path,
    ]
    assert "peak memory" in cfci(*command, "--dry-run")
    assert not list(tmp_path.glob("*/state.pt"))
    output = cfci(*command)
    assert "1 training and 1 validation cases. 2 steps a run; seeds 0, 1" in output
    rows = json.loads((tmp_path / "table-5.json").read_text())["rows"]
    assert [row["variant"] for row in rows] == ["pair-t1-t1ce", "pair-t1-flair", "full", "full-seed1"]
    assert rows[0]["gap_to_full"] == pytest.approx(rows[0]["dice_mean"] - rows[2]["dice_mean"], abs=1e-4)
    original_mtime_ns = (tmp_path / "full/model.safetensors").stat().st_mtime_ns
    cfci(*command)
    assert (tmp_path / "full/model.safetensors").stat().st_mtime_ns == original_mtime_ns


def test_job_trains_and_evaluates_within_time_budget(
    tmp_path, common_arguments, other_directory, cfci, monkeypatch
):
    # The training loop's clock runs 30 times faster than real time.
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 30 * time.monotonic()))
    command = ["job", *common_arguments, "--val", other_directory, "-o", tmp_path, "--minutes"]
    output = cfci(*command, 0.01, fails=True)
    overhead_minutes = float(re.search(r"alone need ([\d.]+)", output)[1])
    cfci(*command, 2 * overhead_minutes + 0.1)
    job_record = json.loads((tmp_path / "job.json").read_text())
    assert 0 < job_record["training_minutes"] < 2 * overhead_minutes + 0.1
    assert (
        read_card(tmp_path / "model.safetensors").training.recipe["budget"]["minutes"]
        == job_record["training_minutes"]
    )
    assert job_record["seconds_a_case_without_reading"] > 0
    assert json.loads((tmp_path / "scores.json").read_text())["summarised"] == ["other"]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="earlier versions ignore __lazy_modules__")
def test_training_runs_without_simpleitk_qt_vtk_and_pydicom(tmp_path, common_arguments):
    import_blocker = (
        "import sys; sys.modules.update(dict.fromkeys(['SimpleITK', 'PySide6', 'vtk', 'pydicom']))"
    )
    arguments = [
        "train",
        *common_arguments,
        "--cache",
        tmp_path / "cache",
        "--folds",
        1,
        "--steps",
        1,
        "-o",
        tmp_path,
    ]
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"{import_blocker}; from cfci_core.cli.main import main; main()",
            *map(str, arguments),
        ],
        check=True,
    )
    assert read_card(tmp_path / "model.safetensors").training.steps == 1
