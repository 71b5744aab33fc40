"""Parsing of TOML tables into structs, with a schema that is derived from the structs' fields."""

from annotationlib import get_annotations
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct, structs

from lidloop.contract import types, values
from lidloop.contract.amounts import parse_cost, parse_duration, parse_tokens
from lidloop.contract.errors import InvalidValueError, UnknownKeyError, locate_errors
from lidloop.contract.files import find_closest_match, normalize_key
from lidloop.contract.rules import parse_restriction_list, parse_rule_list

type Schema = dict[str, values.ValueParser | Schema]
"""For each TOML key, the parser of its value or the schema of its table."""

MAX_DEVELOPERS = 64

PARSERS_BY_TYPE: Mapping[object, values.ValueParser] = {
    str: values.parse_text,
    str | None: values.parse_optional_text,
    bool: values.parse_boolean,
    list[str]: values.parse_text_list,
    types.Seconds: parse_duration,
    types.Dollars: parse_cost,
    types.TokenCount: parse_tokens,
    types.WindowSize: values.parse_window,
    types.DeveloperCount: values.make_developer_count_parser(MAX_DEVELOPERS),
    types.ModelName: values.parse_model_name,
    types.PathList: values.parse_paths,
    types.PatternList: values.parse_patterns,
    types.PatternList | None: values.parse_patterns,
    types.HostList: values.parse_hosts,
    types.WordList: values.parse_word_list,
    types.RuleList: parse_rule_list,
    types.RestrictionList: parse_restriction_list,
}
_TOML_KEYS_BY_STORED_KEY = {"seconds": "time"}


def build_schema(
    struct_type: type[Struct], parsers: Mapping[object, values.ValueParser] = PARSERS_BY_TYPE
) -> Schema:
    """Derive the schema of `struct_type`. `parsers` maps a field's annotation to its value parser."""
    annotations = {
        name: annotation for base in struct_type.__mro__ for name, annotation in get_annotations(base).items()
    }
    schema: Schema = {}
    for key, attribute in _get_attribute_names(struct_type).items():
        annotation = annotations[attribute]
        if annotation in parsers:
            schema[key] = parsers[annotation]
        elif get_origin(annotation) is Literal:
            schema[key] = values.make_choice_parser(*get_args(annotation))
        elif get_origin(annotation) is list:
            [literal] = get_args(annotation)
            schema[key] = values.make_choice_list_parser(*get_args(literal))
        else:
            schema[key] = build_schema(annotation, parsers)
    return schema


def normalize_keys(table: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Return `table` with its keys spelled as in `schema` and its values unchanged. Reject unknown keys."""
    return _convert_table(table, schema, schema, "", parse_values=False)


def parse_table(table: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Return `table` with its keys spelled as in `schema` and its values parsed. Reject unknown keys."""
    return _convert_table(table, schema, schema, "", parse_values=True)


def apply_overrides[S: Struct](base: S, overrides: Mapping[str, Any]) -> S:
    """Return a copy of `base` with the values of `overrides`, which is a result of `parse_table`."""
    attribute_names = _get_attribute_names(type(base))
    changes = {}
    for key, value in overrides.items():
        attribute = attribute_names[key]
        current = getattr(base, attribute)
        changes[attribute] = apply_overrides(current, value) if isinstance(current, Struct) else value
    return structs.replace(base, **changes)


def _get_attribute_names(struct_type: type[Struct]) -> dict[str, str]:
    """Map each TOML key of `struct_type` to its attribute name."""
    fields = zip(struct_type.__struct_encode_fields__, struct_type.__struct_fields__, strict=True)
    return {_TOML_KEYS_BY_STORED_KEY.get(stored_key, stored_key): name for stored_key, name in fields}


def _convert_table(
    table: object, schema: Schema, root_schema: Schema, prefix: str, *, parse_values: bool
) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        name = prefix.rstrip(".")
        raise InvalidValueError(
            "The value must be a table.", f"Write [{name}], with the keys {', '.join(schema)}.", field=name
        )
    canonical_keys = {normalize_key(key): key for key in schema}
    converted: dict[str, Any] = {}
    for raw_key, value in table.items():
        key = canonical_keys.get(normalize_key(raw_key))
        if key is None:
            remedy = _suggest_key(raw_key, schema, root_schema, prefix)
            raise UnknownKeyError(remedy, field=prefix + raw_key[:100])
        field, entry = prefix + key, schema[key]
        if key in converted:
            raise InvalidValueError("The key is given twice.", "Remove one of them.", field=field)
        if isinstance(entry, dict):
            converted[key] = _convert_table(value, entry, root_schema, f"{field}.", parse_values=parse_values)
        else:
            with locate_errors(field=field):
                converted[key] = entry(value) if parse_values else value
    return converted


def _suggest_key(unknown_key: str, schema: Schema, root_schema: Schema, prefix: str) -> str:
    """Return the remedy for a key that may be misspelled or in the wrong table."""
    table_names = dict(_iterate_keys(root_schema))
    key = (
        find_closest_match(unknown_key, table_names, cutoff=1)
        or find_closest_match(unknown_key, schema)
        or find_closest_match(unknown_key, table_names)
    )
    if key is None:
        return f"The keys here are: {', '.join(schema)}."
    if key in schema:
        return f"Did you mean {prefix}{key}?"
    location = f"under [{table_names[key]}]" if table_names[key] else "at the top, before the first table"
    return f"Did you mean {key} {location}?"


def _iterate_keys(schema: Schema, table_name: str = "") -> Iterator[tuple[str, str]]:
    """Yield every key of `schema` and its nested tables, with the dotted name of its table."""
    for key, entry in schema.items():
        yield key, table_name
        if isinstance(entry, dict):
            yield from _iterate_keys(entry, f"{table_name}.{key}".lstrip("."))
