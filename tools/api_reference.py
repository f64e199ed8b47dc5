#!/usr/bin/env python
"""Generate docs/api.md from the signatures and docstrings of the public API.

The source is parsed, not imported, so the page does not depend on the installed libraries.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PACKAGE = "tfusion_plugin"
MAX_SIGNATURE_WIDTH = 100
RESULT_CLASSES = (
    "linking.identities.Identities",
    "model.GalleryIndex",
    "retrieval.topk.Matches",
    "retrieval.metrics.Metrics",
    "retrieval.scores.Scores",
)
PUBLIC_MODULES = {
    "Settings": "settings",
    "Simulator": "data.simulator",
    "Samplers": "data.spatiotemporal",
    "Losses": "losses",
}
INTERNAL_NAMES = {"MethodEntry"}
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by tools/api_reference.py. -->

This page lists the public classes and functions. Array shapes are in brackets, such as [N, D].
The examples run as tests. Some assume that the name they document has been imported."""

type Definition = griffe.Class | griffe.Function


def collect_public_api() -> dict[str, list[Definition]]:
    """Map each section's title to its classes and functions, each of which is listed once."""
    package = griffe.load(PACKAGE, search_paths=[ROOT], allow_inspection=False)
    exports = [package[str(name)].final_target for name in package.exports or ()]
    sections = {
        "Top-level names": exports,
        "Results": [package[path] for path in RESULT_CLASSES],
    }
    for title, path in PUBLIC_MODULES.items():
        sections[title] = [item for item in list_definitions(package[path]) if item not in exports]
    return sections


def list_definitions(module: griffe.Module) -> Iterator[Definition]:
    """Yield the public classes and functions that a module and its submodules define."""
    for name, member in sorted(module.members.items()):
        if name.startswith("_") or name in INTERNAL_NAMES:
            continue
        if isinstance(member, griffe.Module):
            yield from list_definitions(member)
        elif isinstance(member, griffe.Class | griffe.Function):
            yield member


def list_methods(definition: Definition) -> list[griffe.Function]:
    """List the public methods that a class defines, including `__call__`."""
    return [
        member
        for name, member in definition.members.items()
        if isinstance(member, griffe.Function) and (name == "__call__" or not name.startswith("_"))
    ]


def list_parameters(definition: Definition) -> list[griffe.Parameter]:
    """List the parameters of a function or constructor, without `self` and `cls`."""
    if isinstance(definition, griffe.Class) and "NamedTuple" in map(str, definition.bases):
        return [
            griffe.Parameter(name, annotation=member.annotation, default=member.value)
            for name, member in definition.members.items()
            if isinstance(member, griffe.Attribute) and "property" not in member.labels
        ]
    return [item for item in definition.parameters if item.name not in ("self", "cls")]


def parse_sections(definition: Definition | griffe.Attribute) -> list[griffe.DocstringSection]:
    """Parse a Google-style docstring, in which Returns and Yields describe one unnamed value."""
    if definition.docstring is None:
        return []
    # Without an explicit empty name, the parser drops the description's text up to its first colon.
    text = re.sub(r"(?m)^(?:Returns|Yields):\n +", r"\g<0>: ", definition.docstring.value)
    return griffe.Docstring(text).parse("google", warnings=False, returns_multiple_items=False)


def list_documented_attributes(definition: Definition) -> dict[str, str]:
    """Map the public properties and fields that have their own docstring to its text."""
    return {
        name: member.docstring.value
        for name, member in definition.members.items()
        if isinstance(member, griffe.Attribute) and member.docstring and not name.startswith("_")
    }


def format_signature(definition: Definition, name: str) -> str:
    """Format a call signature, with one parameter per line if it is too wide."""
    kinds, parts, has_star = griffe.ParameterKind, [], False
    prefixes: dict[Any, str] = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    for parameter in list_parameters(definition):
        if parameter.kind is kinds.keyword_only and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        text = prefixes.get(parameter.kind, "") + parameter.name
        if parameter.annotation is not None:
            text += f": {parameter.annotation}"
        if parameter.default is not None and parameter.kind not in prefixes:
            text += f" = {parameter.default}"
        parts.append(text)
    returns = getattr(definition, "returns", None)
    suffix = "" if returns is None else f" -> {returns}"
    if len(line := f"{name}({', '.join(parts)}){suffix}") <= MAX_SIGNATURE_WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){suffix}"


def format_list(title: str, items: Iterable[tuple[object, str]]) -> str:
    """Format names and their descriptions as a Markdown list under a bold title."""
    lines = (f"- `{name}`: {' '.join(description.split())}" for name, description in items)
    return f"**{title}**\n\n" + "\n".join(lines)


def format_section(section: griffe.DocstringSection) -> str:
    """Format one section of a docstring as Markdown."""
    title, value = section.kind.value.capitalize(), section.value
    match section.kind.value:
        case "text":
            return value
        case "parameters" | "other parameters" | "attributes":
            return format_list(title, ((item.name, item.description) for item in value))
        case "raises" | "warns":
            return format_list(title, ((item.annotation, item.description) for item in value))
        case "returns" | "yields":
            return f"**{title}:** " + " ".join(value[0].description.split())
        case "examples":
            blocks = (
                f"```pycon\n{text}\n```" if kind.value == "examples" else text
                for kind, text in value
            )
            return "\n\n".join(["**Examples**", *blocks])
        case "admonition":
            return f"**{section.title}:** {value.description}"
    raise ValueError(f"The docstring section {title} is not supported. Add it to format_section.")


def format_definition(definition: Definition, name: str, heading_level: int) -> Iterator[str]:
    """Yield the Markdown blocks of a class or function: heading, signature and docstring."""
    yield f"{'#' * heading_level} `{name}`"
    if isinstance(definition, griffe.Function) or list_parameters(definition):
        yield f"```python\n{format_signature(definition, name)}\n```"
    if "classmethod" in definition.labels:
        yield "This is a class method."
    yield from map(format_section, parse_sections(definition))
    if attributes := list_documented_attributes(definition):
        yield format_list("Properties", attributes.items())


def generate_page(sections: dict[str, list[Definition]]) -> str:
    """Generate the text of docs/api.md from the result of `collect_public_api`."""
    contents = ["| section | names |", "|---|---|"]
    blocks = []
    for title, definitions in sections.items():
        links = (f"[`{item.name}`](#{item.name.lower()})" for item in definitions)
        contents.append(f"| {title} | {', '.join(links)} |")
        blocks.append(f"## {title}")
        for definition in definitions:
            module = PACKAGE if title == "Top-level names" else definition.module.path
            heading, *body = format_definition(definition, definition.name, 3)
            location = f"Import it from `{module}`."
            if bases := getattr(definition, "bases", None):
                location += f" It extends {', '.join(f'`{base}`' for base in bases)}."
            blocks += [heading, location, *body]
            for method in list_methods(definition):
                blocks += format_definition(method, f"{definition.name}.{method.name}", 4)
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(generate_page(collect_public_api()), "utf-8")
