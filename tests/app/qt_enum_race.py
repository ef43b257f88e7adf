"""Paint while a thread that imports the 3D libraries is paused inside PySide's lazy creation of a Qt class.

Prints the name of every Qt enum that the import thread creates. A class is created only once per process,
so this script must run in a fresh one.
"""

import enum
import queue
import sys
import threading
from importlib import import_module

from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QImage, QPainter

from cfci_app import launch

app, paused_enums = launch.create_application(), queue.Queue()
original_create = enum.EnumType._create_


def create_enum_after_pause(enum_type, class_name, *args, **kwargs):
    calling_package = sys._getframe(2).f_globals["__name__"].split(".")[0]
    if calling_package in ("qtpy", "pyvistaqt", "cfci_app") and threading.current_thread() is import_thread:
        paused_enums.put((class_name, resume_event := threading.Event()))
        resume_event.wait()
    return original_create(enum_type, class_name, *args, **kwargs)


def import_scene():
    try:
        import_module("cfci_app.render.scene")
    finally:
        paused_enums.put(None)


enum.EnumType._create_, import_thread = create_enum_after_pause, threading.Thread(target=import_scene)
import_thread.start()
for enum_name, resume_event in iter(paused_enums.get, None):
    print(enum_name, flush=True)
    if enum_name == "Preset":  # QGradient.Preset, a parameter type of one `fillRect` overload
        with QPainter(image := QImage(8, 8, QImage.Format.Format_RGB32)) as painter:
            painter.fillRect(QRectF(0, 0, 3, 3), QColor("red"))
    resume_event.set()
sys.exit("cfci_app.render.scene" not in sys.modules)
