"""Commands that write files.

Each names the result that it exports, prompts for the destination, and confirms before overwriting.
"""

__lazy_modules__ = ["cfci_app.render.surfaces", "cfci_core.export.dicom_seg"]

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtGui import QGuiApplication, QImage

from cfci_app import dialogs
from cfci_app.controllers.application import Controllers
from cfci_app.jobs.messages import PreprocessResponse
from cfci_app.model.case_state import CaseState
from cfci_app.model.result_item import ResultItem
from cfci_app.render.comparison import build_comparison_rows
from cfci_app.render.surfaces import list_stl_paths, write_stl
from cfci_app.report.case_report import CUTAWAY_SIZE, build_case_report
from cfci_app.report.figure import build_figure_row, write_figure
from cfci_app.report.pdf import write_pdf
from cfci_app.storage.image_files import write_gif, write_png
from cfci_app.views.view_grid import ViewGrid
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.dicom_seg import write_dicom_seg
from cfci_core.export.follow_up_tables import get_follow_up_paths
from cfci_core.export.images import MapKind, get_map_paths, get_prepared_paths, write_maps, write_prepared
from cfci_core.export.mni import write_in_mni
from cfci_core.export.record import build_record
from cfci_core.export.results_directory import ResultsDirectory, replace_labels
from cfci_core.export.volumes_table import build_table_row
from cfci_core.io import tables
from cfci_core.io.files import sanitize_file_name
from cfci_core.labels import DISPLAY_NAMES, SCORED_REGIONS, Convention, Region


class ExportCommands:
    """Handlers of the export commands. Those that export one result use the displayed result.

    Attributes:
        last_directory: Directory of the last confirmed export, in which the next dialog starts.
    """

    def __init__(self, controllers: Controllers, view_grid: ViewGrid) -> None:
        self.controllers, self.workspace, self.view_grid = controllers, controllers.workspace, view_grid
        self.last_directory: Path | None = None

    @property
    def case_state(self) -> CaseState:
        """The current case, which must exist."""
        assert self.workspace.current is not None
        return self.workspace.current

    def _get_displayed_result(self) -> tuple[ResultItem, Result]:
        result_item = self.case_state.session.displayed_item
        assert result_item is not None and result_item.result is not None
        return result_item, result_item.result

    def _format_dialog_title(self, action: str) -> str:
        """Return a title for `action` that names the displayed result and says if it is primary."""
        result_item = self._get_displayed_result()[0]
        role = "the result" if result_item is self.case_state.session.primary else "NOT the result"
        return f"{action}: {result_item.title}, {role} of {self.case_state.case.name}"

    def _build_file_stem(self) -> str:
        """Return the default file stem. Only the primary result uses the plain case name."""
        result_item, name = self._get_displayed_result()[0], self.case_state.case.name
        return (
            name
            if result_item is self.case_state.session.primary
            else f"{name}_{sanitize_file_name(result_item.name)}"
        )

    def _confirm_output_paths(self, output_paths: Sequence[Path]) -> bool:
        """Return True if none of `output_paths` is an input, and any overwriting is confirmed."""
        try:
            self.controllers.export.check_not_inputs(output_paths)
        except CfciError as error:
            self.controllers.notifications.show_error(error)
            return False
        if confirmed := dialogs.confirm_overwrite(self.view_grid, output_paths):
            self.last_directory = output_paths[0].parent
        return confirmed

    def _confirm_and_write(self, output_paths: Iterable[Path], write: Callable[[], Path | None]) -> None:
        """Confirm `output_paths`, then run `write` on the file thread.

        `write` may return the path to which it moved superseded files.
        """
        if not (output_paths := list(output_paths)):
            self.controllers.notifications.show_error("There is no tumour to export.")
        elif self._confirm_output_paths(output_paths):
            count_text = f" and {len(output_paths) - 1} more files" if len(output_paths) > 1 else ""
            self.controllers.export.write_in_background(f"{output_paths[0]}{count_text}", write)

    def _get_initial_directory(self) -> Path:
        return self.last_directory or self.case_state.case.files.directory.parent

    def _ask_save_path(
        self, title: str, default_stem: str, file_types: dict[str, str]
    ) -> tuple[Path, str] | None:
        """Prompt for an output file.

        Args:
            title: Dialog caption.
            default_stem: Suggested file name, without a suffix.
            file_types: Maps each description to its space-separated suffixes.

        Returns:
            The path and the selected name filter, or None if the user cancels.
        """
        name_filters = [
            f"{description} ({' '.join(f'*{suffix}' for suffix in suffixes.split())})"
            for description, suffixes in file_types.items()
        ]
        suffixes = tuple(dict.fromkeys(" ".join(file_types.values()).split()))
        return dialogs.ask_save_path(
            self.view_grid,
            title,
            self._get_initial_directory() / f"{default_stem}{suffixes[0]}",
            name_filters,
            suffixes,
        )

    def _ask_output_stem(self, title: str, file_stem: str) -> Path | None:
        """Prompt for a directory, and return it joined with `file_stem`, or None if the user cancels."""
        output_directory = dialogs.ask_directory(self.view_grid, title, self._get_initial_directory())
        return output_directory and output_directory / file_stem

    def export_labels(self) -> None:
        """Export the labels as NIfTI, in the convention of the selected name filter."""
        result, file_types = (
            self._get_displayed_result()[1],
            dict.fromkeys(dialogs.CONVENTIONS_BY_DESCRIPTION, ".nii.gz .nii"),
        )
        default_stem = f"{self._build_file_stem()}_edited" if result.is_edited else self._build_file_stem()
        if selection := self._ask_save_path(
            self._format_dialog_title("Export labels"), default_stem, file_types
        ):
            path, selected_filter = selection
            convention = dialogs.CONVENTIONS_BY_DESCRIPTION.get(
                selected_filter.partition(" (")[0], Convention.BRATS2020
            )
            self._confirm_and_write([path], lambda: replace_labels(result, path, convention))

    def export_maps(self, kind: MapKind) -> None:
        """Export the probability or uncertainty maps, as `kind` specifies."""
        result = self._get_displayed_result()[1]
        if output_stem := self._ask_output_stem(
            self._format_dialog_title("A folder for the maps"), self._build_file_stem()
        ):
            self._confirm_and_write(
                get_map_paths(output_stem, kind, result.regions).values(),
                lambda: write_maps(result, output_stem, kind),
            )

    def export_preprocessed_scans(self) -> None:
        """Export the brain mask and the aligned scans."""
        case = self.case_state.case
        if output_stem := self._ask_output_stem(
            "A folder for the brain mask and the aligned scans", case.name
        ):

            def write(preparation: PreprocessResponse) -> None:
                aligned_case = case.apply_transforms(preparation.transforms)
                self._confirm_and_write(
                    get_prepared_paths(output_stem, case.scans),
                    lambda: write_prepared(aligned_case, preparation.brain_mask, output_stem),
                )

            self.controllers.preparation.request_preparation(self.case_state, write)

    def export_statistics(self) -> None:
        """Export the statistics as CSV or JSON, according to the file suffix."""
        result_item, result = self._get_displayed_result()
        status, file_types = (
            self.case_state.session.get_item_status(result_item),
            {"Table": ".csv", "JSON": ".json"},
        )
        if selection := self._ask_save_path(
            self._format_dialog_title("Export statistics"),
            f"{self._build_file_stem()}_statistics",
            file_types,
        ):
            path = selection[0]

            def write() -> None:
                record = build_record(result, self.workspace.user_atlas, result_item.intensities)
                if path.suffix.lower() == ".json":
                    tables.write_json(path, record)
                else:
                    tables.write_csv(
                        path, [build_table_row(result.case_name, record.details, status, record)]
                    )

            self._confirm_and_write([path], write)

    def export_surfaces(self) -> None:
        """Export the tumour surfaces as STL files."""
        result = self._get_displayed_result()[1]
        if output_stem := self._ask_output_stem(
            self._format_dialog_title("A folder for the surfaces"), self._build_file_stem()
        ):
            self._confirm_and_write(
                list_stl_paths(result, output_stem).values(), lambda: write_stl(result, output_stem)
            )

    def export_dicom_seg(self) -> None:
        """Export the labels as a DICOM SEG file."""
        result, case = self._get_displayed_result()[1], self.case_state.case
        if selection := self._ask_save_path(
            self._format_dialog_title("Export DICOM SEG"), f"{self._build_file_stem()}_seg", {"DICOM": ".dcm"}
        ):
            path = selection[0]
            self._confirm_and_write([path], lambda: write_dicom_seg(result, case, path))

    def _capture_views(self, *, all_views: bool) -> QImage:
        return self.view_grid.capture_image(self.view_grid if all_views else self.view_grid.active_view)

    def save_screenshot(self, *, all_views: bool) -> None:
        """Save a PNG of the active view, or of the whole grid if `all_views` is set."""
        image = self._capture_views(all_views=all_views)
        if selection := self._ask_save_path("Save a picture", self.case_state.case.name, {"Picture": ".png"}):
            self._confirm_and_write([selection[0]], lambda: write_png(image, selection[0]))

    def copy_screenshot(self, *, all_views: bool) -> None:
        """Copy an image of the active view, or of the whole grid if `all_views` is set, to the clipboard."""
        QGuiApplication.clipboard().setImage(self._capture_views(all_views=all_views))

    def pin_views(self) -> None:
        """Attach an image of all views to the case, for its report."""
        result_item, display = self.case_state.session.displayed_item, self.workspace.display
        title = ", ".join(
            filter(None, (display.layer, result_item.title if result_item else "", display.overlay.lower()))
        )
        self.controllers.results.pin_image(self.case_state, title, self._capture_views(all_views=True))

    def save_3d_image(self) -> None:
        """Save a high-resolution PNG of the 3D view."""
        if (image := self.view_grid.volume_view.render_large_image()) is None:
            self.controllers.notifications.show_error("There is no 3D view to save.")
        elif selection := self._ask_save_path(
            "Save the 3D view", f"{self.case_state.case.name}_3D", {"Picture": ".png"}
        ):
            self._confirm_and_write([selection[0]], lambda: write_png(image, selection[0]))

    def save_3d_animation(self) -> None:
        """Save a GIF of one full rotation of the 3D view."""
        if selection := self._ask_save_path(
            "Save the 3D view, turning", f"{self.case_state.case.name}_3D", {"Animation": ".gif"}
        ):
            path = selection[0]
            self.controllers.export.collect_frames(
                self.view_grid.volume_view.iter_rotation_frames(),
                lambda frames: self._confirm_and_write([path], lambda: write_gif(frames, path)),
            )

    def export_mni_labels(self) -> None:
        """Export the labels in MNI space."""
        result = self._get_displayed_result()[1]
        if selection := self._ask_save_path(
            self._format_dialog_title("Export in MNI space"),
            f"{self._build_file_stem()}_mni",
            {"NIfTI": ".nii.gz"},
        ):
            self._confirm_and_write([selection[0]], lambda: write_in_mni(result, selection[0]))

    def export_frequency_map(self) -> None:
        """Export the cohort's frequency map for the region of the selected name filter."""
        file_types = {f"{DISPLAY_NAMES[region]}, {region}": ".nii.gz" for region in SCORED_REGIONS}
        if (
            selection := self._ask_save_path("Export the frequency map", "frequency", file_types)
        ) and self._confirm_output_paths([selection[0]]):
            region = next(
                (candidate for candidate in SCORED_REGIONS if f", {candidate} " in selection[1]), Region.WT
            )
            self.controllers.export.export_frequency_map(selection[0], region)

    def export_follow_up(self) -> None:
        """Export the follow-up files of the current subject."""
        follow_up = self.workspace.follow_up.data
        if follow_up and (
            output_directory := dialogs.ask_directory(
                self.view_grid, "A folder for the follow-up", self._get_initial_directory()
            )
        ):
            self._confirm_and_write(
                get_follow_up_paths(output_directory, follow_up.measurements.subject),
                self.controllers.follow_up.create_writer(output_directory),
            )

    def create_report_writer(self, case_state: CaseState, path: Path) -> Callable[[], None]:
        """Build the report of a case on the GUI thread, where VTK must render.

        Args:
            case_state: The case, whose displayed result is reported.
            path: Output PDF file.

        Returns:
            A function that writes the PDF, and may be called on another thread.
        """
        self.controllers.reports.ensure_measured(case_state)
        document = build_case_report(
            self.workspace,
            case_state,
            self.view_grid.volume_view.render_report_image(case_state, CUTAWAY_SIZE),
        )
        return lambda: write_pdf(document, path)

    def export_report(self) -> None:
        """Export the PDF report."""
        if selection := self._ask_save_path(
            self._format_dialog_title("Save the report"), f"{self._build_file_stem()}_report", {"PDF": ".pdf"}
        ):
            self._confirm_and_write([selection[0]], self.create_report_writer(self.case_state, selection[0]))

    def export_all_cases(self, *, reports: bool) -> None:
        """Export every case's result and the volumes table, and also the PDF reports if `reports` is set."""
        output_directory = dialogs.ask_directory(
            self.view_grid, "A folder for each case's result, and the table", self.last_directory
        )
        if output_directory and (
            convention := dialogs.ask_convention(self.view_grid, "Write the labels as:")
        ):
            results_directory = ResultsDirectory(output_directory)
            if self._confirm_output_paths(
                [results_directory.get_label_path(row.source.name) for row in self.workspace.cohort.rows]
            ):
                write_reports = partial(
                    self.controllers.reports.write_reports,
                    output_directory=results_directory,
                    report_writer=self.create_report_writer,
                )
                self.controllers.export.export_all(
                    output_directory, convention, write_reports if reports else None
                )

    def add_figure_row(self) -> None:
        """Add the current slice to the figure as a new row."""
        self.controllers.figure.add_row(build_figure_row(self.workspace, self.case_state))

    def export_figure(self) -> None:
        """Export the figure as PDF or PNG, first adding the current slice if it has no rows."""
        if not self.workspace.figure.rows:
            self.add_figure_row()
        figure, file_types = self.workspace.figure, {"PDF": ".pdf", "300 dpi picture": ".png"}
        if selection := self._ask_save_path(
            "Export the figure", f"{self.case_state.case.name}_figure", file_types
        ):
            self._confirm_and_write([selection[0]], lambda: write_figure(figure, selection[0]))

    def export_comparison(self) -> None:
        """Export the comparison table as CSV, and each compared model's labels."""
        case_state = self.case_state
        rows = build_comparison_rows(self.workspace, case_state)
        if output_stem := self._ask_output_stem(
            "A folder for the table and each model's labels", case_state.case.name
        ):
            table_path = output_stem.with_name(f"{output_stem.name}_comparison.csv")
            results_by_path = {
                output_stem.with_name(
                    f"{output_stem.name}_{position}_{sanitize_file_name(result_item.title)}.nii.gz"
                ): result_item.result
                for position, result_item in enumerate(case_state.session.side_by_side_items, 1)
                if result_item.result
            }

            def write() -> Path | None:
                superseded_paths = [
                    replace_labels(result, path, Convention.BRATS2020)
                    for path, result in results_by_path.items()
                ]
                tables.write_csv(table_path, rows)
                return next(filter(None, superseded_paths), None)

            self._confirm_and_write([table_path, *results_by_path], write)
