"""Training, evaluation and timing of a model within a time limit, such as on a rented GPU."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options
from cfci_core.errors import CfciError
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import tables
from cfci_core.measure.summary import CaseScores
from cfci_core.modality import list_missing_modality_sets
from cfci_core.models.card import ModelCard
from cfci_core.models.device import describe_hardware
from cfci_core.models.weights import Model
from cfci_core.network.cfci_net import CFCINet
from cfci_core.train.data import Split
from cfci_core.train.recipe import Recipe
from cfci_core.workflows.evaluation import load_labelled_case, score_case

_TIMED_RUN_COUNT = 3
_OPTIONS = Options(allow_missing=True)


@dataclass(frozen=True)
class TimedJob:
    """The time budget and the measurements of a job. They are stored in `job.json`, so that it can resume.

    Raises:
        CfciError: If `split` has no validation cases.
    """

    recipe: Recipe
    split: Split
    run_directory: Path
    total_minutes: float
    """The time limit for reading, training and scoring together."""
    start_time: float
    """The value of `time.monotonic()` from which `total_minutes` count."""

    def __post_init__(self) -> None:
        if not self.split.validation:
            raise CfciError("A job needs validation cases: give --val, or --folds of 2 or more.")

    @property
    def validation_sources(self) -> list[CaseFiles]:
        """The files of the validation cases."""
        return [case.source for case in self.split.validation]

    @property
    def _summary_path(self) -> Path:
        return self.run_directory / "job.json"

    def _estimate_scoring_seconds(self, device: str) -> float:
        """Time untrained weights, which run as fast as trained ones, and extrapolate with a margin."""
        recipe, sources = self.recipe, self.validation_sources
        card = ModelCard(
            name="", network=recipe.network, protocol=recipe.protocol, parameters=0, most_missing_scans=3
        )
        segmenter = Segmenter(Model(card, CFCINet(recipe.network).state_dict()), device=device)
        segmenter.predictor.warm_up()
        trial_start_time = time.monotonic()
        segmenter.segment(load_labelled_case(sources[0], _OPTIONS)[0])
        segmentations_per_case = (
            2 + recipe.calibrate + len(list_missing_modality_sets(3)) * recipe.score_missing_scans
        )
        segmentation_count = segmentations_per_case * len(sources) + _TIMED_RUN_COUNT + 1
        return 1.3 * segmentation_count * (time.monotonic() - trial_start_time + 0.3) + 10

    def build_budgeted_recipe(self, device: str) -> Recipe:
        """Return the recipe with a training budget that leaves enough time to score on `device`.

        A resumed job keeps the budget of its first start.

        Raises:
            CfciError: If no time remains for training.
        """
        if not self._summary_path.exists():
            scoring_seconds = self._estimate_scoring_seconds(device)
            overhead_minutes = (time.monotonic() - self.start_time + scoring_seconds) / 60
            if overhead_minutes >= self.total_minutes:
                raise CfciError(f"Reading and scoring alone need {overhead_minutes:.1f} minutes.")
            tables.write_json(self._summary_path, {"training_minutes": self.total_minutes - overhead_minutes})
        training_minutes = json.loads(self._summary_path.read_bytes())["training_minutes"]
        return self.recipe.with_overrides({"budget": {"minutes": training_minutes}})

    def score_case(self, segmenter: Segmenter, source: CaseFiles) -> CaseScores:
        """Return the scores of `segmenter` on the validation case `source`."""
        return score_case(segmenter, source, _OPTIONS)

    def write_summary(self, segmenter: Segmenter) -> dict[str, object]:
        """Time `segmenter` on one validation case, add the timings to `job.json`, and return its content."""
        case = load_labelled_case(self.validation_sources[0], _OPTIONS)[0].original
        provenances = [segmenter.segment(case, _OPTIONS).origin for _ in range(_TIMED_RUN_COUNT)]
        summary = json.loads(self._summary_path.read_bytes()) | {
            "hardware": describe_hardware(segmenter.device),
            "precision": provenances[0].precision,
            "seconds_a_case_without_reading": min(provenance.seconds or 0 for provenance in provenances),
            "minutes_taken": round((time.monotonic() - self.start_time) / 60, 2),
        }
        tables.write_json(self._summary_path, summary)
        return summary
