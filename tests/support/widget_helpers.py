"""Finding and using widgets from Python."""

from datetime import datetime

import ipywidgets as widgets
from internals import as_typed

from diffusion_kit import Config

START = Config(model="practice-sd3", device="cpu")


def parts(view):
    widget = getattr(view, "_widget", None) or getattr(view, "widget", view)
    return [widget, *(part for child in getattr(widget, "children", ()) for part in parts(child))]


def first_of(view, kind):
    return next(part for part in parts(view) if isinstance(part, kind))


def html(view):
    return "".join(part.value for part in parts(view) if isinstance(part, widgets.HTML))


def click(view, name):
    next(part for part in parts(view) if isinstance(part, widgets.Button) and part.description == name).click()


def field(form, name):
    "Its tab is opened, if it has one."
    for index, names in enumerate(form._groups.values()):
        if name in names:
            form._more.selected_index, form._tabs.selected_index = 0, index
    return form._fields[name]


def type_in(form, name, value):
    field(form, name).input.value = as_typed(name, value)


def upload(form, files):
    facts = {"type": "", "size": 1, "last_modified": datetime.now()}
    button = next(part for part in parts(form) if isinstance(part, widgets.FileUpload))
    button.value = [facts | {"name": name, "content": memoryview(content)} for name, content in files.items()]
