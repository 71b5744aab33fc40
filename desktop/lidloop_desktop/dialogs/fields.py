"""Form fields that are bound to keys of a goal file or of config.toml."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QWidget

from lidloop.errors import LidloopError
from lidloop_desktop.ui.layouts import Column, LayoutItem, Row
from lidloop_desktop.ui.text import PlainLabel, TextEditor, set_style_property
from lidloop_desktop.ui.widgets import ComboBox, LineEdit

type Table = dict[str, Any]


class Field[E: QWidget](QWidget):
    """An editor with a title, an error label and a hint label, for the TOML value at the dotted `key`.

    The value of a blank field is None, which selects the key's default.
    """

    edited = Signal()

    def __init__(self, key: str, title: str, editor: E, *buttons: LayoutItem) -> None:
        super().__init__()
        self.key, self.editor = key, editor
        self.hint_label, self.error_label = PlainLabel("", "small"), PlainLabel("", "error")
        self._loaded_value: object = None
        self._loaded_editor_value: object = None
        if title:
            editor.setAccessibleName(title)
        self.setFocusProxy(editor)
        editor_row = Row((editor, 1), *buttons)
        self.setLayout(
            Column(PlainLabel(title, "heading"), editor_row, self.error_label, self.hint_label, spacing=4)
        )
        self.edited.connect(lambda: self.set_error(""))

    def load_value(self, value: object) -> None:
        self.set_editor_value(value)
        self._loaded_value, self._loaded_editor_value = value, self.get_editor_value()

    def get_value(self) -> object:
        """Return the editor's value or, if the user has not edited it, the loaded value unchanged."""
        editor_value = self.get_editor_value()
        return self._loaded_value if editor_value == self._loaded_editor_value else editor_value

    def set_error(self, message: str) -> None:
        self.error_label.set_text(message)
        set_style_property(self.editor, "invalid", bool(message))

    def set_editor_value(self, value: object) -> None:
        raise NotImplementedError

    def get_editor_value(self) -> object:
        raise NotImplementedError


class LineField(Field[LineEdit]):
    """A single line of text."""

    def __init__(self, key: str, title: str, placeholder: str = "", *buttons: LayoutItem) -> None:
        super().__init__(key, title, LineEdit(title, placeholder), *buttons)
        self.editor.textChanged.connect(self.edited)

    def set_editor_value(self, value: object) -> None:
        self.editor.setText("" if value is None else str(value))

    def get_editor_value(self) -> object:
        return self.editor.text().strip() or None


class TextField(Field[TextEditor]):
    """Multi-line text."""

    def __init__(
        self, key: str, title: str, placeholder: str, min_lines: int = 1, *, monospace: bool = False
    ) -> None:
        super().__init__(key, title, TextEditor(placeholder, (min_lines, 8), monospace=monospace))
        self.editor.textChanged.connect(self.edited)

    def set_editor_value(self, value: object) -> None:
        self.editor.setPlainText("\n".join(map(str, value)) if isinstance(value, list) else str(value or ""))

    def get_editor_value(self) -> object:
        return self.get_text().strip() or None

    def get_text(self) -> str:
        return self.editor.document().toRawText().replace("\u2029", "\n").replace("\u2028", "\n")


class ListField(TextField):
    """A list of strings, one on each line."""

    def get_editor_value(self) -> list[str] | None:
        return [line.strip() for line in self.get_text().split("\n") if line.strip()] or None

    def add_entries(self, entries: Iterable[str]) -> None:
        self.set_editor_value(list(dict.fromkeys([*(self.get_editor_value() or []), *entries])))


class ChoiceField(Field[ComboBox]):
    """One of a fixed set of values. A loaded value that is not in the set is added to it."""

    def __init__(self, key: str, title: str, values_by_label: Mapping[str, object]) -> None:
        super().__init__(key, title, ComboBox(title, values_by_label))
        self._values = list(values_by_label.values())
        self.editor.currentIndexChanged.connect(self.edited)

    def set_editor_value(self, value: object) -> None:
        if value is not None and value not in self._values:
            self._values.append(value)
            self.editor.addItem("As in the file")
        self.editor.setCurrentIndex(0 if value is None else self._values.index(value))

    def get_editor_value(self) -> object:
        return self._values[self.editor.currentIndex()]


class BooleanField(Field[QCheckBox]):
    """A check box."""

    def __init__(self, key: str, label: str) -> None:
        super().__init__(key, "", QCheckBox(label))
        self.editor.toggled.connect(self.edited)

    def set_editor_value(self, value: object) -> None:
        self.editor.setChecked(value is True)

    def get_editor_value(self) -> object:
        return self.editor.isChecked()


class FormBinding:
    """Converts between a nested TOML table and fields with dotted keys, such as "budget.time"."""

    def __init__(self, fields: Iterable[Field[Any]], on_edit: Callable[[], object]) -> None:
        self.fields_by_key = {field.key: field for field in fields}
        for field in self.fields_by_key.values():
            field.edited.connect(on_edit)

    def load_table(self, table: Mapping[str, Any]) -> None:
        for key, field in self.fields_by_key.items():
            value: Any = table
            for name in key.split("."):
                value = value.get(name) if isinstance(value, Mapping) else None
            field.load_value(value)

    def get_table(self, include_blank: bool = False) -> Table:
        table: Table = {}
        for key, field in self.fields_by_key.items():
            if (value := field.get_value()) is not None or include_blank:
                *parent_names, name = key.split(".")
                subtable = table
                for parent_name in parent_names:
                    subtable = subtable.setdefault(parent_name, {})
                subtable[name] = value
        return table

    def clear_errors(self) -> None:
        for field in self.fields_by_key.values():
            field.set_error("")

    def show_field_error(self, error: LidloopError) -> Field[Any] | None:
        """Show `error` below the first field at or under `error.field`. Return that field, or None."""
        for key, field in self.fields_by_key.items():
            if f"{key}.".startswith(f"{error.field}."):
                field.set_error(str(error.with_location(field="", source="")))
                return field
        return None
