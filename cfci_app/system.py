"""Checks for the Linux system libraries that Qt needs, run before a missing one can make Qt abort."""

import ctypes
import os
import shutil
import sys

# Library soname -> Debian and Ubuntu package. dnf installs by soname.
_REQUIRED_LIBRARIES = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libfontconfig.so.1": "libfontconfig1",
    "libdbus-1.so.3": "libdbus-1-3",
    "libxkbcommon.so.0": "libxkbcommon0",
}
_X11_LIBRARIES = {
    "libX11-xcb.so.1": "libx11-xcb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-sync.so.1": "libxcb-sync1",
    "libxcb-util.so.1": "libxcb-util1",
    "libxcb-xfixes.so.0": "libxcb-xfixes0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
}
_XVFB_PACKAGES = ("xvfb", "xauth", "libgl1-mesa-dri", "fonts-dejavu-core")


def _can_load_library(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def has_display() -> bool:
    """Return whether a display or Qt platform is configured. Always True on systems other than Linux."""
    variable_names = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    return sys.platform != "linux" or any(os.environ.get(name) for name in variable_names)


def build_install_command(*, xvfb: bool = False) -> list[str]:
    """Return the apt-get or dnf command that installs the missing system packages.

    Args:
        xvfb: Also require Xvfb and the X11 libraries, for running without a display.

    Returns:
        The command's arguments, to be run as root. Empty if nothing is missing or the system is not Linux.
    """
    if sys.platform != "linux":
        return []
    needs_x11 = os.environ.get("QT_QPA_PLATFORM", "xcb") == "xcb" and (xvfb or "DISPLAY" in os.environ)
    missing_packages = {
        library: package
        for library, package in (
            _REQUIRED_LIBRARIES | _X11_LIBRARIES if needs_x11 else _REQUIRED_LIBRARIES
        ).items()
        if not _can_load_library(library)
    }
    is_xvfb_missing = xvfb and not (shutil.which("xvfb-run") and shutil.which("xauth"))
    if not missing_packages and not is_xvfb_missing:
        return []
    if shutil.which("dnf"):
        xvfb_packages = ["xorg-x11-server-Xvfb", "mesa-dri-drivers"] * is_xvfb_missing
        return [
            "dnf",
            "install",
            "-y",
            *(f"{library}()(64bit)" for library in missing_packages),
            *xvfb_packages,
        ]
    return ["apt-get", "install", "-y", *missing_packages.values(), *_XVFB_PACKAGES * is_xvfb_missing]
