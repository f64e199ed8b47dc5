"""Adding the plugin's models and datasets to torchreid's registries."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from torch import nn
from torchreid import data

from tfusion_plugin.data.names import register_time_parser
from tfusion_plugin.errors import InputError, suggest_name
from tfusion_plugin.host.data.simulated import (
    Simulated,
    SimulatedSource,
    SimulatedVideo,
    parse_simulated_time,
)
from tfusion_plugin.host.data.veri776 import VeRi776
from tfusion_plugin.host.patches import (
    MODELS,
    accept_legacy_files,
    patch_engine_losses,
    patch_module_paths,
)
from tfusion_plugin.models import timm_network
from tfusion_plugin.models.pooled import PROBE_SIZES, PooledNetwork
from tfusion_plugin.models.siamese import add_verifier
from tfusion_plugin.models.sigma import make_gaussian
from tfusion_plugin.settings import SigmaSettings

Builder = Callable[..., nn.Module]
"""A model builder, which takes torchreid's `num_classes`, `loss`, `pretrained` and `use_gpu`."""

_USER_BACKBONES: set[str] = set()
"""Names from `register_backbone`. They may be registered again, as when a notebook cell reruns."""


def register() -> None:
    """Register the plugin's models and datasets with torchreid, and timm's if it is installed.

    Afterwards `torchreid.models.build_model` accepts `sigma_<name>`, `siamese_<name>` and
    `timm_<name>`, and the data managers accept the plugin's datasets. Repeated calls do nothing.

    Examples:
        >>> import torchreid
        >>> register()
        >>> model = torchreid.models.build_model("sigma_squeezenet1_1", 10, pretrained=False)
        >>> model.feature_dim
        512
    """
    register_builtins()
    if find_spec("timm"):
        _register_timm()


def register_backbone(
    name: str, make: Callable[[], nn.Module], size: tuple[int, int] | None = None
) -> None:
    """Register a custom backbone as the models `name`, `sigma_<name>` and `siamese_<name>`.

    Args:
        name: The `model.name`. Registering the same custom name again replaces it.
        make: Returns a new module that maps images [B, 3, H, W] to a feature map [B, C, h, w].
        size: Input height and width, if the module accepts only one uncommon size.

    Raises:
        InputError: If `name` belongs to a built-in model or has a reserved prefix, or if `make` is
            not a function.

    Examples:
        >>> import torchreid
        >>> register_backbone("one_layer", lambda: nn.Conv2d(3, 32, 8, 8))
        >>> torchreid.models.build_model("one_layer", num_classes=10).feature_dim
        32
    """
    register_builtins()
    if name in MODELS.keys() - _USER_BACKBONES or name.startswith(("sigma_", "siamese_", "timm_")):
        raise InputError(f"The model name {name} is taken. Choose another name.")
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            "register_backbone needs `make` to be a function that makes a new module each time."
        )
    _register_variants(name, partial(_build_pooled, name, make, [size] if size else PROBE_SIZES))
    _USER_BACKBONES.add(name)


@cache
def register_builtins() -> None:
    """Register everything except timm's models, because importing timm takes seconds."""
    patch_module_paths()
    for name, builder in list(MODELS.items()):
        _register_variants(name, builder)
    data.register_image_dataset("simulated", Simulated)
    data.register_image_dataset("simulated_source", SimulatedSource)
    data.register_image_dataset("veri776", VeRi776)
    data.register_video_dataset("simulated_video", SimulatedVideo)
    for name in ("simulated", "simulated_source", "simulated_video"):
        register_time_parser(name, parse_simulated_time)
    patch_engine_losses()


def get_model_builder(name: str) -> Builder:
    """Return the builder of the model `name`, registering timm's models if it is one of them."""
    register_builtins()
    if name not in MODELS and timm_network.PREFIX in name:
        if not find_spec("timm"):
            raise InputError(f"{name} needs an extra. Run: pip install '.[timm]'")
        _register_timm()
    if name not in MODELS:
        raise InputError(
            f"There is no model {name}. Did you mean {suggest_name(name, MODELS)}? "
            "A backbone of your own needs register_backbone first."
        )
    return MODELS[name]


@cache
def _register_timm() -> None:
    for name in timm_network.list_timm_names():
        _register_variants(name, partial(_build_timm, name))


def _register_variants(name: str, builder: Builder) -> None:
    """Register `builder` under `name`, `siamese_<name>` and `sigma_<name>`."""
    siamese, sigma = partial(_build_siamese, builder), partial(_build_sigma, builder)
    for prefix, variant in (("", builder), ("siamese_", siamese), ("sigma_", sigma)):
        MODELS[prefix + name] = partial(_build_named, prefix + name, variant)


def _build_named(name: str, builder: Builder, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Build a network and record `name` on it, so that a script's checkpoints can store it."""
    with accept_legacy_files():
        network = builder(*args, **kwargs)
    vars(network)["built_as"] = name
    return network


def _build_pooled(
    name: str, make: Callable[[], nn.Module], sizes: Any, num_classes: int, loss: str, **_: Any
) -> nn.Module:
    return PooledNetwork(name, make(), num_classes, loss, sizes)


def _build_timm(name: str, num_classes: int, loss: str, pretrained: bool, **_: Any) -> nn.Module:
    return timm_network.TimmNetwork(name, num_classes, loss, pretrained)


def _build_sigma(
    builder: Builder,
    num_classes: int,
    loss: str,
    settings: SigmaSettings | None = None,
    **kwargs: Any,
) -> nn.Module:
    plain = builder(num_classes=num_classes, loss="softmax", **kwargs)
    return make_gaussian(plain, num_classes, loss, settings or SigmaSettings())


def _build_siamese(builder: Builder, loss: str, **kwargs: Any) -> nn.Module:
    # Built for "triplet", a torchreid network returns its features beside its logits.
    return add_verifier(builder(loss="triplet" if loss == "siamese" else loss, **kwargs))
