"""Additional images of a case, such as ADC, perfusion or PET."""

from functools import partial

import numpy as np

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.results import ResultsController
from cfci_app.controllers.viewing import ViewingController
from cfci_app.model.case_session import AdditionalImage
from cfci_app.model.case_state import CaseState
from cfci_app.model.layers import LAYER_NAMES, Layer, build_image_layer
from cfci_app.model.signals import Subscription
from cfci_app.storage.case_index import compute_json_digest
from cfci_core.cases.options import as_matrix
from cfci_core.geometry import Volume
from cfci_core.io.files import get_file_stamp
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.workflows.additional_images import read_aligned_image


def _get_image_name(source: ImageSource) -> str:
    """Return the layer name of `source`, with a suffix if it collides with a built-in layer's name."""
    return f"{source.name} (further)" if source.name in LAYER_NAMES else source.name


def _load_image(
    case_state: CaseState, source: ImageSource, saved_record: AdditionalImage | None
) -> tuple[AdditionalImage, Volume, Layer]:
    """Load and register `source`, reusing the transform in `saved_record` if the files are unchanged."""
    stamp = compute_json_digest([get_file_stamp(path)[1:] for path in source.paths])
    cached_transform = (
        np.array(saved_record.transform) if saved_record and saved_record.stamp == stamp else None
    )
    image, transform = read_aligned_image(case_state.case, case_state.transforms, source, cached_transform)
    path = None if source in case_state.case.files.sources else source.paths[0]
    record = AdditionalImage(
        name=_get_image_name(source), path=path, transform=as_matrix(transform), stamp=stamp
    )
    return record, image, build_image_layer(image, case_state.case.grid)


def restore_image(
    case_state: CaseState, saved_record: AdditionalImage
) -> tuple[AdditionalImage, Volume, Layer]:
    """Reload an additional image that a saved session refers to.

    Args:
        case_state: The case to which the image is aligned.
        saved_record: The image's stored name, path and transform.

    Returns:
        The updated record, the image in the case's world coordinates, and its display layer.

    Raises:
        CfciError: If the image cannot be read.
    """
    source_by_name = {_get_image_name(source): source for source in case_state.case.files.sources}
    fallback_source = ImageFile(case_state.case.files.directory / saved_record.name)
    return _load_image(
        case_state,
        ImageFile(saved_record.path)
        if saved_record.path
        else source_by_name.get(saved_record.name, fallback_source),
        saved_record,
    )


class ImagesController(Controller):
    """Controller that adds, restores and removes a case's additional images."""

    def __init__(self, services: Services, results: ResultsController, viewing: ViewingController) -> None:
        super().__init__(services)
        self.results, self.viewing = results, viewing
        self._case_subscription = Subscription(self.workspace.get_case_signals, self._restore_images)

    def _restore_images(self) -> None:
        """Reload the additional images that the current session lists."""
        if case_state := self.workspace.current:
            for saved_record in case_state.session.review.images:
                remove_action = (
                    f"Forget {saved_record.name}",
                    partial(self.remove_image, case_state, saved_record.name),
                )
                on_error = partial(
                    lambda action, error: self.notifications.show_error(error, action), remove_action
                )
                self.tasks.run(
                    partial(restore_image, case_state, saved_record),
                    partial(self._store_image, case_state),
                    on_error,
                )

    def add_image(self, case_state: CaseState, source: ImageSource) -> None:
        """Register `source` to `case_state` and display it, replacing any image of the same name."""

        def on_loaded(loaded_image: tuple[AdditionalImage, Volume, Layer]) -> None:
            self._store_image(case_state, loaded_image)
            if case_state is self.workspace.current:
                self.viewing.update_settings(layer=loaded_image[0].name)
                self.notifications.show_status(f"{loaded_image[0].name} is aligned. Shift+A checks that.")

        self.notifications.show_status(f"Aligning {source.name}…")
        self.tasks.run(partial(_load_image, case_state, source, None), on_loaded)

    def _store_image(
        self, case_state: CaseState, loaded_image: tuple[AdditionalImage, Volume, Layer]
    ) -> None:
        """Add a loaded image to the case state and its session, and measure the results again."""
        record, image, layer = loaded_image
        session, name = case_state.session, record.name
        session.review = session.copy_review(
            images=tuple(
                (
                    {other_record.name: other_record for other_record in session.review.images}
                    | {name: record}
                ).values()
            )
        )
        case_state.imported_paths = (*case_state.imported_paths, *filter(None, [record.path]))
        case_state.layers, case_state.images = (
            {**case_state.layers, name: layer},
            {**case_state.images, name: image},
        )
        for item in session.finished_items:
            self.results.measure(case_state, item)

    def remove_image(self, case_state: CaseState, name: str) -> None:
        """Remove the additional image `name` from `case_state`, and measure the results again."""
        display, session = self.workspace.display, case_state.session
        self.viewing.update_settings(
            layer=case_state.case.anchor_modality if display.layer == name else display.layer,
            colour_layer="" if display.colour_layer == name else display.colour_layer,
        )
        session.review = session.copy_review(
            images=tuple(record for record in session.review.images if record.name != name)
        )
        case_state.images = {key: image for key, image in case_state.images.items() if key != name}
        case_state.layers = {key: layer for key, layer in case_state.layers.items() if key != name}
        for item in session.finished_items:
            self.results.measure(case_state, item)
