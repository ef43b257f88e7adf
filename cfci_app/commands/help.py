"""The keyboard and mouse help, generated from the command table, and the About box."""

from collections import defaultdict
from html import escape

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QTextBrowser, QWidget

from cfci_app import dialogs
from cfci_app.commands.command import MenuTable
from cfci_core import __version__
from cfci_core.export.record import NOTICE

MOUSE_BINDINGS = {
    "Left click or drag": "Move the crosshair, also on a 3D surface; or use the tool",
    "Wheel": "Change slice",
    "Right drag, Ctrl+wheel": "Zoom",
    "Middle drag, Shift+drag": "Pan",
    "Ctrl+drag": "Contrast",
    "Double click": "Maximise a view, or go back",
}
_GROUP_BY_MENU = {
    "&Segment": "Files and segmenting",
    "&File": "Files and segmenting",
    "&Help": "Files and segmenting",
    "&View": "Viewing",
    "&Go": "Moving about",
    "&Edit": "Correcting",
}
_COLUMN_COUNT = 3


def format_help_html(menu_table: MenuTable) -> str:
    """Return an HTML table of the mouse bindings and the shortcuts in `menu_table`, grouped by topic."""
    native_format, groups = (
        QKeySequence.SequenceFormat.NativeText,
        defaultdict(list, Mouse=list(MOUSE_BINDINGS.items())),
    )
    for title, commands in menu_table.items():
        menu, _, submenu = title.partition("/")
        for command in (item for item in commands if item and item.keys):
            key = QKeySequence.listFromString(command.keys)[0].toString(native_format)
            groups[submenu if menu != "&File" and submenu else _GROUP_BY_MENU[menu]].append(
                (key, command.text.rstrip("…"))
            )
    columns: list[list[str]] = [[] for _ in range(_COLUMN_COUNT)]
    for title, rows in groups.items():
        shortest_column = min(columns, key=len)
        shortest_column.append(
            f"<tr><td colspan='2' style='color: #8fb4ff; padding-top: 6px'><b>{escape(title)}</b></td></tr>"
        )
        shortest_column += [
            f"<tr><td align='right'><nobr><b>{escape(key)}</b>&nbsp;</nobr></td><td>{escape(text)}</td></tr>"
            for key, text in rows
        ]
    return (
        "<table width='100%'><tr>"
        + "".join(f"<td><table>{''.join(column)}</table></td>" for column in columns)
        + "</tr></table>"
    )


def show_help(parent: QWidget, menu_table: MenuTable) -> None:
    """Open a window that lists the mouse bindings and the shortcuts in `menu_table`."""
    browser = QTextBrowser(parent)
    browser.setWindowFlag(Qt.WindowType.Dialog)
    browser.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    browser.setWindowTitle("Keys and mouse")
    browser.setHtml(format_help_html(menu_table))
    browser.resize(1240, 690)
    QShortcut(QKeySequence.StandardKey.Cancel, browser, browser.close)
    browser.show()


def show_about(parent: QWidget) -> None:
    """Show the version, licence and data credits."""
    text = f"CFCI Viewer {__version__}, under the MIT licence.\n{NOTICE}\n\nIt uses Qt under the LGPL 3."
    dialogs.show_message(
        parent, "About", f"{text} The bundled models were trained on BraTS and TCGA-LGG data."
    )
