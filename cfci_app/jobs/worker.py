"""Worker process, which holds torch and the models and handles one request at a time."""

__lazy_modules__ = ["cfci_app.jobs.fine_tuning"]

import traceback
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path

from cfci_app.jobs import messages
from cfci_app.jobs.fine_tuning import fine_tune
from cfci_core.cases.case import Case, read_case
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.label_maps import read_reference
from cfci_core.cases.options import Options
from cfci_core.editing.propagate import propagate
from cfci_core.errors import CfciError
from cfci_core.inference.scff_weights import compute_scff_weights, predict_with_occlusion
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io.files import get_file_stamp
from cfci_core.measure.summary import score_result
from cfci_core.memory import enable_heap_reuse
from cfci_core.models.device import describe_hardware
from cfci_core.preprocess.mni import register_to_mni
from cfci_core.preprocess.prepare import PreparedCase, prepare
from cfci_core.workflows.series_selection import resolve_series
from cfci_core.workflows.visit_results import register_and_segment_visits


class _RequestCancelledError(Exception):
    pass


@lru_cache(8)
def _load_segmenter(stamp: tuple[Path, int, int], device: str) -> Segmenter:
    """Load the model that the file `stamp` identifies. A modified file has a new stamp and is reloaded."""
    return Segmenter(stamp[0], device=device)


def _to_preprocess_response(preprocessed: PreparedCase) -> messages.PreprocessResponse:
    return messages.PreprocessResponse(
        preprocessed.original.digests, preprocessed.transforms, preprocessed.brain
    )


class Worker:
    """Request handler that caches the most recently read and the most recently preprocessed case."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._case_cache: tuple[object, Case] | None = None
        self._preprocessed_cache: tuple[object, PreparedCase] | None = None

    def _report_progress(self, stage: str, fraction: float) -> None:
        """Send a progress message, or raise `_RequestCancelledError` if the client has sent `Stop`."""
        if self.connection.poll():  # only `Stop` is sent while a request runs
            raise _RequestCancelledError
        self.connection.send(messages.ProgressUpdate(stage, fraction))

    def _load_case(self, source: CaseFiles) -> Case:
        """Read the case `source`, or return the cached case if its files are unchanged."""
        if self._case_cache is None or self._case_cache[0] != (source, source.compute_stamp()):
            self._case_cache = None
            self._case_cache = (source, source.compute_stamp()), read_case(source)
        return self._case_cache[1]

    def _preprocess_case(self, source: CaseFiles, options: Options) -> PreparedCase:
        """Preprocess the case `source`, or return the cached output for the same files and options."""
        mask_digest = options.brain_mask and options.brain_mask.compute_digest()
        cache_key = (
            source,
            source.compute_stamp(),
            options.allow_missing,
            options.insist,
            mask_digest,
            options.transforms,
        )
        if self._preprocessed_cache is None or self._preprocessed_cache[0] != cache_key:
            self._preprocessed_cache = None
            self._report_progress("Reading the scans", 0)
            self._preprocessed_cache = (
                cache_key,
                prepare(self._load_case(source), options, self._report_progress),
            )
        return self._preprocessed_cache[1]

    def _handle_request(self, request: messages.Request) -> object:
        """Execute `request` and return the value of its response."""
        if isinstance(request, messages.ResolveSeries):
            return resolve_series(request.source)
        if isinstance(request, messages.Propagate):
            case = self._load_case(request.source)
            return propagate(case, request.result, request.corrected, request.checked).labels
        if isinstance(request, messages.FineTune):
            return fine_tune(request, self._report_progress)
        segmenter = _load_segmenter(get_file_stamp(request.model), request.device)
        if isinstance(request, messages.RegisterVisits):
            return register_and_segment_visits(
                lambda index: (read_case(request.visits[index][0]), *request.visits[index][1:]),
                len(request.visits),
                lambda: segmenter,
                self._report_progress,
                store_result=lambda result: result,  # the window stores new results whole
            )
        if isinstance(request, messages.WarmUp):
            return self._handle_warm_up(request, segmenter)
        return self._handle_case_request(request, segmenter)

    def _handle_warm_up(self, request: messages.WarmUp, segmenter: Segmenter) -> messages.WarmUpResponse:
        preprocess_response = None
        if request.source is None:
            segmenter.predictor.warm_up()
        else:
            with suppress(CfciError):  # a later Segment request reports the error
                preprocessed = self._preprocess_case(request.source, request.options)
                _ = preprocessed.fingerprint  # fills the cached property
                preprocess_response = (
                    _to_preprocess_response(preprocessed) if preprocessed.is_modified else None
                )
        device_name = "CPU" if segmenter.device.type == "cpu" else describe_hardware(segmenter.device)
        return messages.WarmUpResponse(device_name, segmenter.cpu_fallback_reason, preprocess_response)

    def _handle_case_request(self, request: messages.CaseRequest, segmenter: Segmenter) -> object:
        """Execute a request that needs the preprocessed case, after verifying the scans' digests."""
        preprocessed = self._preprocess_case(request.source, request.options)
        if request.digests not in (None, preprocessed.original.digests):
            raise CfciError("The scans changed on disk after they were opened. Open the case again.")
        if isinstance(request, messages.Preprocess):
            return _to_preprocess_response(preprocessed)
        if isinstance(request, messages.ComputeSelectionWeights):
            return compute_scff_weights(segmenter, preprocessed)
        if isinstance(request, messages.Locate):
            return register_to_mni(preprocessed, request.tumour)
        if isinstance(request, messages.SegmentOccluded):
            return messages.SegmentResponse(
                predict_with_occlusion(segmenter, preprocessed, request.options, request.occluded_modality),
                segmenter.description,
                None,
            )
        segment = segmenter.segment if isinstance(request, messages.SegmentAndLocate) else segmenter.predict
        result = segment(preprocessed, request.options, self._report_progress)
        if isinstance(request, messages.Score):
            return score_result(result, read_reference(request.source, preprocessed.original))
        return messages.SegmentResponse(
            result,
            segmenter.description,
            _to_preprocess_response(preprocessed) if preprocessed.is_modified else None,
        )

    def serve(self) -> None:
        """Handle requests until the connection closes, sending one `Response` for each."""
        enable_heap_reuse()
        while True:
            request = self.connection.recv()
            if isinstance(request, messages.Stop):
                continue
            try:
                response = messages.Response(self._handle_request(request))
            except _RequestCancelledError:
                response = messages.Response()
            except CfciError as error:
                response = messages.Response(error=error)
            except MemoryError:
                response = messages.Response(error=CfciError("There is not enough free memory."))
            except Exception:
                response = messages.Response(error=RuntimeError(traceback.format_exc()))
            self.connection.send(response)
