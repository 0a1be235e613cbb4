"""Controls that are generated from the fields of a settings class, for the forms of the plugin's widgets.

The classes in `napari_esure.settings` give each field a type, a default, a label and a help text. The command line
makes its options from the same fields.
"""

from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from magicgui import widgets

from napari_esure.errors import InputError
from napari_esure.plugin.controls import CheckBoxes, EditableChoice, set_row_visible
from napari_esure.settings import FINDINGS, IMMERSIONS, REMOVABLE

USUAL_VALUES = {"immersion": tuple(IMMERSIONS)}  # of the settings that take other values too
TICKED_NAMES = {"ignore": FINDINGS, "remove": REMOVABLE}  # of the settings that take any number of these
FINDING_TOOLTIPS = {
    "outliers": "Hot, dead and struck pixels.",
    "offsets": "A fixed pattern of brighter and darker pixels, rows or columns.",
    "periodic-gain": "A gain that repeats every few rows or columns.",
    "ripple": "Fine stripes from electrical interference.",
    "noise-map": "Noise whose strength differs across the field.",
    "jpeg": "The traces of JPEG compression.",
    "motion": "Movement of the specimen between frames.",
    "labels": "Images without noise, such as masks, which are left as they are.",
}


class SettingsForm:
    """A control for each named field of a settings class. An empty text box means the default.

    Attributes
    ----------
    controls : dict
        The magicgui widgets, by the names of their settings.
    rows : dict
        The same controls as Qt widgets, by their labels, for `make_form`.
    """

    def __init__(self, settings_class: Any, names: Sequence[str]) -> None:
        type_hints = get_type_hints(settings_class)
        all_fields = {field.name: field for field in fields(settings_class)}
        self._fields = {name: all_fields[name] for name in names}
        self._is_shown: dict[str, bool] = {}
        self.controls = {name: _make_control(field, type_hints[name]) for name, field in self._fields.items()}
        self.rows = {self._fields[name].metadata["label"]: control.native for name, control in self.controls.items()}

    def show_only_if(self, **conditions: bool) -> None:
        """Show each named setting if its condition holds, and else hide it. A hidden setting has its default."""
        self._is_shown |= conditions
        for name, is_shown in conditions.items():
            set_row_visible(self.controls[name].native, is_shown)

    def read_values(self) -> dict[str, Any]:
        """Return keyword arguments for the settings class. Hidden controls and empty text boxes are left out."""
        values = {}
        for name, control in self.controls.items():
            if not self._is_shown.get(name, True):
                continue
            value = control.value
            metadata = self._fields[name].metadata
            is_numeric = metadata["minimum"] is not None  # only numbers have a lower bound
            if is_numeric and value.strip():
                numbers = tuple(parse_number(word, metadata["label"]) for word in value.split())
                value = numbers if len(numbers) > 1 else numbers[0]
            if not isinstance(value, str):
                values[name] = value
            elif value.strip():
                values[name] = value.strip()
        return values


def _make_control(field: Field[Any], type_hint: Any) -> Any:
    """Make a drop-down list for a choice of words, check boxes for a boolean or for findings, and else a text box."""
    control: Any
    if field.name in TICKED_NAMES:
        return CheckBoxes({name: FINDING_TOOLTIPS.get(name, "") for name in TICKED_NAMES[field.name]})
    if field.name in USUAL_VALUES:
        return EditableChoice(USUAL_VALUES[field.name], field.metadata["help"])
    if get_origin(type_hint) is Literal:
        control = widgets.ComboBox(choices=get_args(type_hint), value=field.default)
    elif type_hint is bool:
        control = widgets.CheckBox(value=bool(field.default))
    else:
        control = widgets.LineEdit()
        control.native.setPlaceholderText("default" if field.default is None else str(field.default))
    control.tooltip = field.metadata["help"]
    return control


def parse_number(text: str, label: str) -> float:
    """Return the number that was typed into the control with this label, or raise an InputError.

    A typographic minus sign is accepted, and so is the comma after an item of a list.
    """
    try:
        return float(text.replace("−", "-").rstrip(","))
    except ValueError:
        raise InputError(f"{label} is {text!r}; type a number, with a point for decimals.") from None
