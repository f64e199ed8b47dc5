import doctest
import runpy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import griffe
import pytest

import tfusion_plugin

reference = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "tools/api_reference.py"))
SECTIONS = reference.collect_public_api()
DEFINITIONS = [definition for section in SECTIONS.values() for definition in section]
CALLABLES = [item for parent in DEFINITIONS for item in (parent, *reference.list_methods(parent))]
WITH_EXAMPLES = [item for item in CALLABLES if item.docstring and ">>>" in item.docstring.value]

SAMPLE_SOURCE = '''
def scale(values: list[int], factor: int = 2, *, clip: bool = False) -> list[int]:
    """Scale values.

    Args:
        values: The inputs,
            shape [N].
        factor: The multiplier.

    Returns:
        The products: one for
        each input.

    Raises:
        ValueError: If `factor` is 0.

    Examples:
        >>> scale([1])
        [2]
    """
'''


def get_name(definition):
    return definition.path.removeprefix("tfusion_plugin.")


def find_undocumented_parameters(definition):
    """A constructor's parameters may be documented on a base class."""
    documented = set()
    for owner in [definition, *(definition.mro() if definition.is_class else [])]:
        documented |= reference.list_documented_attributes(owner).keys()
        for section in reference.parse_sections(owner):
            if section.kind.value in ("parameters", "other parameters", "attributes"):
                documented |= {item.name.lstrip("*") for item in section.value if item.description}
    return [p.name for p in reference.list_parameters(definition) if p.name not in documented]


@pytest.fixture
def sample_function():
    with griffe.temporary_visited_module(SAMPLE_SOURCE) as module:
        yield module["scale"]


def test_page_matches_docstrings():
    is_current = reference.PAGE.read_text("utf-8") == reference.generate_page(SECTIONS)
    assert is_current, "Run tools/api_reference.py"


def test_collect_public_api_lists_every_export_once():
    names = [definition.name for definition in DEFINITIONS]
    assert {*tfusion_plugin.__all__, "Identities", "Site", "IdentityGroups"} <= {*names}
    assert len(names) == len({*names})


def test_format_definition_renders_every_section(sample_function):
    assert [*reference.format_definition(sample_function, "scale", 3)] == [
        "### `scale`",
        "```python\n"
        "scale(values: list[int], factor: int = 2, *, clip: bool = False) -> list[int]\n```",
        "Scale values.",
        "**Parameters**\n\n- `values`: The inputs, shape [N].\n- `factor`: The multiplier.",
        "**Returns:** The products: one for each input.",
        "**Raises**\n\n- `ValueError`: If `factor` is 0.",
        "**Examples**\n\n```pycon\n>>> scale([1])\n[2]\n```",
    ]


def test_find_undocumented_parameters_detects_omission(sample_function):
    assert find_undocumented_parameters(sample_function) == ["clip"]


@pytest.mark.parametrize("definition", CALLABLES, ids=get_name)
def test_public_callable_documents_every_parameter(definition):
    assert definition.docstring
    assert find_undocumented_parameters(definition) == []


def test_main_entry_points_have_examples():
    names = {definition.name for definition in WITH_EXAMPLES}
    assert {"Sightings", "evaluate", "simulate", "identify"} <= names


@pytest.mark.parametrize("definition", WITH_EXAMPLES, ids=get_name)
def test_docstring_example_runs(definition, tmp_path, monkeypatch):
    namespace = dict(vars(import_module(definition.module.path)))
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        definition.docstring.value, namespace, definition.path, str(definition.filepath), 0
    )
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(example, out=report.append).failed == 0, "".join(report)
