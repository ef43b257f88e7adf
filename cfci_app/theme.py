"""The application's dark theme: palette, style sheet and icons."""

from PySide6.QtGui import QColor, QIcon, QPalette
from PySide6.QtWidgets import QApplication

from cfci_core.bundled import ICON_PATH, ICONS_DIRECTORY

WINDOW, BASE, BUTTON, BORDER = "#1c1f26", "#14161b", "#2b303b", "#363c49"
TEXT, MUTED, ACCENT, WARNING = "#e4e7ee", "#98a1b3", "#3b74e0", "#f0c070"

_STYLE_SHEET = f"""
QToolBar {{ border: 0; border-bottom: 1px solid {BORDER}; spacing: 2px; padding: 2px;
    background: {WINDOW}; }}
QToolButton {{ border: 0; border-radius: 4px; padding: 4px 6px; }}
QToolButton:hover {{ background: {BUTTON}; }}
QToolButton:checked {{ background: #2c4a80; }}
QToolButton[role=raised] {{ background: {BUTTON}; border: 1px solid {BORDER}; }}
QToolButton[role=raised]:hover {{ border-color: {MUTED}; }}
QToolButton[role=raised]:checked {{ background: #2c4a80; }}
QPushButton {{ background: {BUTTON}; border: 1px solid {BORDER}; border-radius: 4px; padding: 5px 10px; }}
QPushButton:hover {{ border-color: {MUTED}; }}
QPushButton:checked {{ background: #2c4a80; }}
QPushButton[role=primary]:enabled {{ background: {ACCENT}; border-color: {ACCENT}; color: white; }}
QPushButton[role=primary] {{ font-weight: bold; padding: 6px 16px; }}
QPushButton[role=small] {{ padding: 3px 0; }}
QPushButton[role=small]:checked {{ background: {ACCENT}; color: white; }}
QPushButton[role=thumbnail] {{ background: black; padding: 0; border-radius: 0; }}
QPushButton[role=link] {{ background: none; border: 0; color: #8fb4ff; padding: 0; }}
QCheckBox::indicator, QListView::indicator {{
    border: 1px solid {MUTED}; border-radius: 2px; width: 11px; height: 11px; }}
QCheckBox::indicator:checked, QListView::indicator:checked {{
    image: url("{ICONS_DIRECTORY.as_posix()}/tick.svg"); }}
QComboBox, QLineEdit {{ background: {BASE}; border: 1px solid #4a5263; border-radius: 4px;
    padding: 3px 6px; }}
QComboBox:hover {{ border-color: {MUTED}; }}
QComboBox::drop-down {{ border: 0; width: 20px; }}
QComboBox::down-arrow {{ image: url("{ICONS_DIRECTORY.as_posix()}/down.svg"); width: 11px; height: 11px; }}
QLabel[role=title] {{ font-size: 22pt; }}
QLabel[role=headline] {{ font-weight: bold; }}
QLabel[role=section] {{ color: {MUTED}; border-top: 1px solid {BORDER}; padding-top: 5px;
    font-weight: bold; }}
#proposal {{ background: #24385e; }}
QLabel[role=quiet] {{ color: {MUTED}; }}
QLabel[role=warning] {{ color: {WARNING}; }}
QLabel[role=legend], QLabel[role=column] {{ padding: 3px 6px; }}
#banner {{ background: #58262b; }}
QTabWidget::pane {{ border: 0; border-top: 1px solid {BORDER}; }}
QTabBar::tab {{ padding: 6px 7px; color: {MUTED}; border-bottom: 2px solid transparent; }}
QTabBar::tab:selected {{ color: {TEXT}; border-color: {ACCENT}; }}
QScrollArea, QTableView, QListView, QTreeView {{ border: 0; }}
QHeaderView::section {{ background: {BASE}; color: {MUTED}; border: 0; padding: 3px 4px; }}
QProgressBar {{ border: 0; border-radius: 4px; background: {BASE}; text-align: center; }}
QProgressBar::chunk {{ background: #2c4a80; border-radius: 4px; }}
QStatusBar {{ border-top: 1px solid {BORDER}; }}
QStatusBar::item {{ border: 0; }}
"""


def load_icon(name: str) -> QIcon:
    """Return the bundled SVG icon whose file stem is `name`."""
    return QIcon(str(ICONS_DIRECTORY / f"{name}.svg"))


def apply_theme(app: QApplication) -> None:
    """Set the style, palette, style sheet and icon of `app`, unless the theme is already applied."""
    if app.styleSheet() == _STYLE_SHEET:
        return
    app.setStyle("Fusion")
    palette, role = QPalette(QColor(BUTTON), QColor(WINDOW)), QPalette.ColorRole
    colours = {
        **dict.fromkeys((role.WindowText, role.Text, role.ButtonText, role.ToolTipText), TEXT),
        **dict.fromkeys((role.Base, role.ToolTipBase), BASE),
        **{role.AlternateBase: WINDOW, role.Highlight: "#2c4a80", role.HighlightedText: "white"},
        **{role.PlaceholderText: MUTED, role.Accent: ACCENT},
    }
    for colour_role, colour in colours.items():
        palette.setColor(colour_role, QColor(colour))
    for colour_role in (role.WindowText, role.Text, role.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, colour_role, QColor("#646c7c"))
    app.setPalette(palette)
    app.setStyleSheet(_STYLE_SHEET)
    app.setWindowIcon(QIcon(str(ICON_PATH)))
