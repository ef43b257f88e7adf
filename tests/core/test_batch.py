"""Edge cases of `BatchRunner` that need no model."""

from cfci_core.cases.options import Options
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.workflows.batch import BatchRunner


def test_empty_batch_yields_no_outcome(tmp_path):
    assert list(BatchRunner(None, ResultsDirectory(tmp_path), Options()).run([])) == []
