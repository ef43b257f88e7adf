"""Standard dialogs: file selection, confirmation, label convention and messages."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QInputDialog, QMessageBox, QWidget

from cfci_core.labels import Convention

CONVENTIONS_BY_DESCRIPTION = {
    "BraTS 2020: NCR 1, ED 2, ET 4": Convention.BRATS2020,
    "BraTS 2023 on: NCR 1, ED 2, ET 3": Convention.BRATS2023,
    "BraTS-PED 2024: ET 1, NCR 2, ED 4": Convention.BRATS_PED,
    "Decathlon, nnU-Net: ED 1, NCR 2, ET 3": Convention.DECATHLON,
    "Whole tumour only: 1": Convention.WHOLE_TUMOUR,
}
IMAGE_FILTER = "Images (*.nii *.nii.gz *.nrrd *.mha)"
LABEL_FILE_FILTER = "Labels (*.nii *.nii.gz *.nrrd *.mha *.dcm)"
_Button = QMessageBox.StandardButton


def ask_directory(parent: QWidget, title: str, initial_directory: Path | None = None) -> Path | None:
    """Prompt for an existing directory, and return it, or None if the user cancels."""
    selected_path = QFileDialog.getExistingDirectory(parent, title, str(initial_directory or ""))
    return Path(selected_path) if selected_path else None


def ask_open_path(
    parent: QWidget, title: str, name_filter: str, initial_directory: Path | None = None
) -> Path | None:
    """Prompt for an existing file.

    Args:
        parent: Owner of the dialog.
        title: Dialog caption.
        name_filter: Qt name filter, such as `IMAGE_FILTER`.
        initial_directory: Directory to show first; None uses Qt's default.

    Returns:
        The selected path, or None if the user cancels.
    """
    selected_path = QFileDialog.getOpenFileName(parent, title, str(initial_directory or ""), name_filter)[0]
    return Path(selected_path) if selected_path else None


def ask_save_path(
    parent: QWidget, title: str, default_path: Path, name_filters: Sequence[str], suffixes: tuple[str, ...]
) -> tuple[Path, str] | None:
    """Prompt for an output path.

    The dialog does not confirm overwriting. The caller does, once the suffix is known.

    Args:
        parent: Owner of the dialog.
        title: Dialog caption.
        default_path: Initially selected path.
        name_filters: Qt name filters, one per file type.
        suffixes: Accepted lower-case suffixes. A name with none of them gets the first one that the
            selected filter lists, or else `suffixes[0]`.

    Returns:
        The path and the selected name filter, or None if the user cancels.
    """
    options = QFileDialog.Option.DontConfirmOverwrite
    selected_path, selected_filter = QFileDialog.getSaveFileName(
        parent, title, str(default_path), ";;".join(name_filters), options=options
    )
    if not selected_path:
        return None
    default_suffix = next((suffix for suffix in suffixes if f"*{suffix}" in selected_filter), suffixes[0])
    return Path(
        selected_path if selected_path.lower().endswith(suffixes) else selected_path + default_suffix
    ), selected_filter


def confirm(parent: QWidget, text: str, button_text: str) -> bool:
    """Show `text` as a modal warning, and return whether the user clicks `button_text` instead of Cancel."""
    message_box = QMessageBox(QMessageBox.Icon.Warning, "CFCI Viewer", text, _Button.Cancel, parent)
    message_box.setTextFormat(Qt.TextFormat.PlainText)
    confirm_button = message_box.addButton(button_text, QMessageBox.ButtonRole.DestructiveRole)
    message_box.setDefaultButton(_Button.Cancel)
    message_box.exec()
    message_box.deleteLater()
    return message_box.clickedButton() is confirm_button


def confirm_overwrite(parent: QWidget, paths: Iterable[Path]) -> bool:
    """Return True if none of `paths` exists, or if the user agrees to overwrite those that do."""
    existing_paths = [path for path in paths if path.exists()]
    count_text = f" and {len(existing_paths) - 1} more files" if len(existing_paths) > 1 else ""
    return not existing_paths or confirm(parent, f"Replace {existing_paths[0]}{count_text}?", "Replace")


def ask_convention(parent: QWidget, prompt: str) -> Convention | None:
    """Prompt for a label convention, and return it, or None if the user cancels."""
    description, accepted = QInputDialog.getItem(
        parent, "Label values", prompt, list(CONVENTIONS_BY_DESCRIPTION), editable=False
    )
    return CONVENTIONS_BY_DESCRIPTION[description] if accepted else None


def show_message(parent: QWidget | None, title: str, text: str) -> None:
    """Show `text` as plain text in a message box, without blocking."""
    message_box = QMessageBox(QMessageBox.Icon.NoIcon, title, text, _Button.Close, parent)
    message_box.setTextFormat(Qt.TextFormat.PlainText)
    message_box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    message_box.open()
