"""Background file export that never overwrites an input, and the Export all command."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtGui import QImage

from cfci_app.controllers.autosave import AutosaveController
from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.primary_results import PrimaryResult, create_primary_result_loader
from cfci_app.model.cohort import Cohort
from cfci_core.cases.case_files import CaseFiles
from cfci_core.errors import CfciError
from cfci_core.export.mni import FrequencyMap
from cfci_core.export.record import Status
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.superseded import format_backup_note, move_to_backup
from cfci_core.export.volumes_table import VOLUMES_TABLE_NAME, Row, build_table_row, update_volumes_table
from cfci_core.geometry import Volume
from cfci_core.io import files
from cfci_core.labels import Convention, Region
from cfci_core.measure.atlas import Atlas


def iter_with_progress[T](cohort: Cohort, items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate over `items`, showing "`description` i of n" as the export progress of `cohort`."""
    for position, item in enumerate(items, 1):
        cohort.export_progress = f"{description} {position} of {len(items)}"
        yield item
    cohort.export_progress = ""


def _export_primary_result(
    primary: PrimaryResult,
    case_name: str,
    output_directory: ResultsDirectory,
    convention: Convention,
    atlas: Atlas | None,
) -> Path | None:
    """Write a case's primary result. If the user discarded it, move its earlier export to a backup.

    Returns:
        The directory to which existing files were moved, or None.
    """
    if primary.result:
        return output_directory.write(
            primary.result, convention, accepted=primary.review.accepted, atlas=atlas
        ).backup_directory
    previous_record = output_directory.read_record(case_name)
    is_discarded = primary.review.discarded and previous_record and previous_record.inputs == primary.digests
    with move_to_backup(
        output_directory.list_case_paths(case_name) if is_discarded else []
    ) as backup_directory:
        return backup_directory


class ExportController(Controller):
    """Controller that writes exports on the file thread."""

    def __init__(self, services: Services, autosave: AutosaveController) -> None:
        super().__init__(services)
        self.autosave = autosave

    def check_not_inputs(self, targets: Sequence[Path]) -> None:
        """Check that no path in `targets` is an input of the cohort or of the current case.

        Raises:
            CfciError: If writing a target would overwrite a case's file, a model or an imported file.
        """
        input_paths = [path for row in self.workspace.cohort.rows for path in row.source.paths]
        if case_state := self.workspace.current:
            models = [item.model for item in case_state.session.result_items if item.model]
            input_paths += [*case_state.case.files.paths, *models, *case_state.imported_paths]
        files.check_inputs_not_overwritten(targets, input_paths)

    def write_in_background(self, description: str, write: Callable[[], Path | None]) -> None:
        """Run `write` on the file thread, and report its completion in the status bar.

        Args:
            description: Text that follows "Wrote" in the status message.
            write: Writes the files. It may return the directory to which it moved existing files.
        """

        def on_written(backup_directory: Path | None) -> None:
            self.notifications.show_status(
                f"Wrote {description}. {format_backup_note(backup_directory)}"
                if backup_directory
                else f"Wrote {description}"
            )

        self.tasks.run(write, on_written, in_order=True)

    def collect_frames(
        self, frames: Iterator[QImage], on_collected: Callable[[list[QImage]], object]
    ) -> None:
        """Render `frames` one at a time, so that the event loop runs in between.

        Args:
            frames: Lazy iterator that renders each frame on the GUI thread.
            on_collected: Called with all frames. If there are none, an error is shown instead.
        """

        async def render_frames() -> None:
            images = []
            for frame in frames:
                images.append(frame)
                self.notifications.show_status(f"Frame {len(images)}…")
                await self.tasks.run_async(lambda: None)
            on_collected(images) if images else self.notifications.show_error("There is no 3D view to save.")

        self.tasks.start(render_frames())

    def export_all(
        self,
        path: Path,
        convention: Convention,
        on_exported: Callable[[list[CaseFiles]], object] | None = None,
    ) -> None:
        """Export each case's primary result, and update the volumes table.

        Each case is a separate task, so that the user can open other cases in the meantime.

        Args:
            path: Output directory.
            convention: Label values of the written masks.
            on_exported: Called with the cases whose results were written.
        """
        cohort, output_directory = self.workspace.cohort, ResultsDirectory(path)
        rows, load_primary = cohort.rows, create_primary_result_loader(self.workspace, self.autosave)

        def export_case(source: CaseFiles) -> tuple[bool, Path | None]:
            primary = load_primary(source)
            return primary.result is not None, _export_primary_result(
                primary, source.name, output_directory, convention, self.workspace.user_atlas
            )

        async def export_cases() -> None:
            exported_sources: list[CaseFiles] = []
            skipped_rows: list[Row] = []
            backup_directories: list[Path | None] = []
            for row in iter_with_progress(cohort, rows, "Exporting case"):
                source, error_message = row.source, row.error
                try:
                    has_result, backup_directory = await self.tasks.run_async(
                        partial(export_case, source), in_order=True
                    )
                except CfciError as error:
                    has_result, backup_directory, error_message = False, None, str(error)
                backup_directories.append(backup_directory)
                if has_result:
                    exported_sources.append(source)
                else:
                    status = Status.FAILED if error_message else Status.UNSEGMENTED
                    skipped_rows.append(
                        build_table_row(source.name, source.details, status, None, error_message)
                    )
            backup_directories.append(
                await self.tasks.run_async(
                    lambda: update_volumes_table(output_directory, skipped_rows), in_order=True
                )
            )

            message = (
                f"Wrote the masks of {len(exported_sources)} of {len(rows)} cases, "
                f"and {VOLUMES_TABLE_NAME}, to {path}."
            )
            if first_backup := next(filter(None, backup_directories), None):
                message += f" {format_backup_note(first_backup.parent)}"
            if failures := [row for row in skipped_rows if row["error"]]:
                self.notifications.show_error(
                    f"{message} Failed: {len(failures)}. {failures[0]['case']}: {failures[0]['error']}"
                )
            self.notifications.show_status(message)
            if on_exported:
                on_exported(exported_sources)

        self.tasks.start(export_cases())

    def export_frequency_map(self, path: Path, region: Region) -> None:
        """Write the MNI-space frequency map of `region`, over all segmented cases, to `path`."""
        load_primary, cohort = (
            create_primary_result_loader(self.workspace, self.autosave),
            self.workspace.cohort,
        )
        sources = [row.source for row in cohort.rows if row.status not in (Status.UNSEGMENTED, Status.FAILED)]
        frequency_map = FrequencyMap(region)

        def add_case(source: CaseFiles) -> None:
            if result := load_primary(source).result:
                frequency_map.add(Volume(result.labels, result.grid), result.origin, source.name)

        async def build_map() -> None:
            error_messages = []
            for source in iter_with_progress(cohort, sources, "Adding case"):
                try:
                    await self.tasks.run_async(partial(add_case, source), in_order=True)
                except CfciError as error:
                    error_messages.append(str(error))
            self.write_in_background(
                f"the map of {frequency_map.case_count} cases to {path}", lambda: frequency_map.write(path)
            )
            if error_messages:
                self.notifications.show_error(
                    f"Left out of the map: {len(error_messages)}. {error_messages[0]}"
                )

        self.tasks.start(build_map())
