"""A mypy plugin that drops NumPy's overloads of indexing for arrays of a known rank.

There are about fifty, and mypy tries each at every level of `a[b[c]]`, which then takes minutes.
The arrays here declare no rank, so the general overloads lose no type information.
"""

import re
from collections.abc import Callable

from mypy.nodes import OverloadedFuncDef
from mypy.plugin import ClassDefContext, Plugin


def drop_ranked_overloads(context: ClassDefContext) -> None:
    for method in context.cls.defs.body:
        if isinstance(method, OverloadedFuncDef) and method.name == "__getitem__":
            general_overloads = [
                item for item in method.items if not re.search(r"ArrayT|_\dD|_JustND", str(item))
            ]
            method.items, method.unanalyzed_items = general_overloads, general_overloads.copy()


class IndexingPlugin(Plugin):
    def get_customize_class_mro_hook(self, name: str) -> Callable[[ClassDefContext], None] | None:
        return drop_ranked_overloads if name == "numpy.ndarray" else None


def plugin(version: str) -> type[Plugin]:
    return IndexingPlugin
