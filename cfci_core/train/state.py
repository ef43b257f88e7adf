"""Reading and writing the training state from which a run resumes, in every released format."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cfci_core.errors import CfciError
from cfci_core.io import files
from cfci_core.network.config import NetworkConfig
from cfci_core.schema import Schema
from cfci_core.train.cache import CachedCase
from cfci_core.train.recipe import Augmentation, Loss, Optimiser, Sampling

STATE_FORMAT = 3
TRAINING_CASES_KEY = "training cases"

State = dict[str, Any]


def write_state(path: Path, state: State) -> None:
    """Write `state` to `path` atomically, with the current format number."""
    stream = io.BytesIO()
    torch.save({"format": STATE_FORMAT, **state}, stream)
    files.write_atomically(path, stream.getvalue())


def read_state(path: Path) -> State:
    """Read the training state at `path` onto the CPU, without upgrading it.

    Raises:
        CfciError: The file is unreadable, or has a newer format.
    """
    try:
        state = torch.load(path, "cpu", weights_only=True)
        format_number = int(state["format"])
    except Exception as error:  # torch.load raises arbitrary exception types for a damaged file
        raise CfciError(f"Cannot resume: {path} is damaged or is not a training state") from error
    if format_number > STATE_FORMAT:
        raise CfciError(f"Cannot resume: {path} was saved by a newer version of CFCI Viewer")
    return state


def add_default_settings(state: State) -> State:
    """Return a tumour model's `state` with the recipe keys that its format lacked, at their defaults."""
    tables: dict[str, type[Schema]] = {
        "network": NetworkConfig,
        "sampling": Sampling,
        "augmentation": Augmentation,
        "optimiser": Optimiser,
        "loss": Loss,
    }
    identity = state["identity"]
    settings = {
        name: schema.model_validate(identity[name]).model_dump(mode="json") for name, schema in tables.items()
    }
    return state | {"identity": identity | settings}


def upgrade_from_format_1(
    state: State, training_cases: Sequence[CachedCase], held_out_cases: Sequence[CachedCase]
) -> State:
    """Return a format-1 `state` whose training cases are identified as they are today.

    Format 1 identified a raw case by a digest that depended on its brain mask, and ordered folds by that
    digest, so the raw cases that the run trained on cannot be determined. The run continues with
    `training_cases`. Those of `held_out_cases` that it may have trained on are recorded as training data, and
    are never scored.
    """
    identity, additional_fingerprints = dict(state["identity"]), []
    saved_digests, cases = set(identity[TRAINING_CASES_KEY]), [*training_cases, *held_out_cases]
    unmatched_count = len(saved_digests - {case.digest for case in cases})
    if 0 < unmatched_count <= sum(case.raw for case in cases) and (
        held_out_cases or len(saved_digests) == len(training_cases)
    ):
        identity[TRAINING_CASES_KEY] = sorted(case.digest for case in training_cases)
        additional_fingerprints = [
            case.fingerprint for case in held_out_cases if case.raw or case.digest in saved_digests
        ]
    return state | {"identity": identity, "also_seen": additional_fingerprints}
