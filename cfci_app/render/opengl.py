"""Check that OpenGL supports VTK. It must run before VTK renders, because VTK crashes otherwise."""

from functools import cache

from PySide6.QtGui import QGuiApplication, QOffscreenSurface, QOpenGLContext, QSurfaceFormat

_GL_RENDERER = 0x1F01


def set_default_surface_format() -> None:
    """Set the default surface format to OpenGL 3.2 core with an alpha buffer.

    Call it before the first window is created, or the 3D view is black on Wayland.
    """
    surface_format = QSurfaceFormat()
    surface_format.setRenderableType(QSurfaceFormat.RenderableType.OpenGL)
    surface_format.setProfile(QSurfaceFormat.OpenGLContextProfile.CoreProfile)
    surface_format.setVersion(3, 2)
    surface_format.setAlphaBufferSize(8)
    QSurfaceFormat.setDefaultFormat(surface_format)


@cache
def _probe_opengl() -> tuple[bool, str]:
    """Return whether OpenGL is usable, with its version and renderer or with the reason why it is not."""
    if (platform := QGuiApplication.platformName()) in ("offscreen", "minimal", "vnc"):
        return False, f"Qt's {platform} platform has no OpenGL"
    context, surface = QOpenGLContext(), QOffscreenSurface()
    surface.create()
    if not (context.create() and context.makeCurrent(surface)):
        return False, "this display offers no OpenGL, as is common over remote desktops"
    major, minor = context.format().majorVersion(), context.format().minorVersion()
    renderer = context.functions().glGetString(_GL_RENDERER)
    context.doneCurrent()
    if context.isOpenGLES() or (major, minor) < (3, 2):
        return False, f"it needs desktop OpenGL 3.2, and this display has {major}.{minor}"
    return True, f"{major}.{minor} on {renderer}"


def get_unavailable_reason() -> str:
    """Return the reason why the 3D view is unavailable, or "" if it is available."""
    is_usable, text = _probe_opengl()
    return "" if is_usable else text


def describe() -> str:
    """Return the OpenGL version and renderer, or the reason why there is no 3D view."""
    is_usable, text = _probe_opengl()
    return text if is_usable else f"no 3D view, because {text}"
