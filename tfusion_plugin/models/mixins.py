"""Replacing a network's `forward` by changing its class.

A wrapper module would prefix every tensor's name, and torchreid would then load none of them.
"""

from functools import cache
from typing import Any, ClassVar

from torch import nn


class NetworkMixin(nn.Module):
    """Base class of the mixins that `add_mixin` puts in front of a network's own class."""

    class_prefix: ClassVar[str]
    """Precedes the name of the network's class, and so is part of the fingerprint."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by the two base classes, because the generated class cannot be imported."""
        return _create_instance, type(self).__bases__, self.__getstate__()


def add_mixin(network: Any, mixin: type) -> None:
    """Change the class of `network` to one that derives from `mixin` and from its current class."""
    network.__class__ = _combine_classes(mixin, network.__class__)


@cache
def _combine_classes(mixin: Any, network_class: type) -> type:
    return type(mixin.class_prefix + network_class.__name__, (mixin, network_class), {})


def _create_instance(mixin: type, network_class: type) -> Any:
    return object.__new__(_combine_classes(mixin, network_class))
