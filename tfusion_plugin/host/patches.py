"""Every monkeypatch of torchreid or torch, and every change of a process-wide torch flag.

A patch exists only where the library has no hook. Each function's docstring gives the reason.
Functions named `patch_*` last for the process. The context managers undo their change on exit.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torchreid import data, engine, models

from tfusion_plugin.data.images import read_image
from tfusion_plugin.errors import InputError
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.legacy_files import repack_legacy_file

MODELS: dict[str, Callable[..., torch.nn.Module]] = vars(models)["__model_factory"]
"""torchreid's private table of model builders. It has no function that adds or lists models."""
DATASETS: dict[str, dict[str, Any]] = {
    "image": vars(data.datasets)["__image_datasets"],
    "video": vars(data.datasets)["__video_datasets"],
}
"""torchreid's private tables of dataset classes. It has no function that lists or replaces them."""


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value`, and restore the original on exit."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def patch_module_paths() -> None:
    """Make `torchreid.utils` and its siblings importable, as in torchreid's own repository.

    The PyPI release has these modules under `torchreid.reid`, which breaks upstream's scripts.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("torchreid.reid."):
            sys.modules.setdefault(name.replace(".reid.", ".", 1), module)


def patch_image_reader(next_init_fn: Callable[[int], None] | None = None, worker: int = 0) -> None:
    """Replace torchreid's `read_image`, which ignores EXIF orientation and clips 16-bit images.

    This is also a loader's `worker_init_fn`, because a spawned worker imports torchreid anew.

    Args:
        next_init_fn: The loader's original `worker_init_fn`, which is called afterwards.
        worker: The worker id to pass to `next_init_fn`.
    """
    vars(sys.modules[data.ImageDataset.__module__])["read_image"] = read_image
    if next_init_fn:
        next_init_fn(worker)


def patch_engine_losses() -> None:
    """Make torchreid's engines raise `InputError` on outputs that they would misread.

    They treat any tuple of tensors as the logits of several heads, so they would silently train on
    the mean and variance of a `sigma_` network, or on the outputs of a `siamese_` network.
    """
    _patch_forward_backward(engine.ImageSoftmaxEngine, "softmax")
    _patch_forward_backward(engine.ImageTripletEngine, "triplet")
    original = engine.Engine.compute_loss  # a user's own engine calls this

    @wraps(original)
    def compute_loss(self: Any, criterion: Any, outputs: Any, targets: Any) -> Any:
        if isinstance(outputs, Gaussian):
            raise InputError(
                "compute_loss would take this model's mean and variance for logits. Pass them to "
                'tfusion_plugin.DistributionLoss, or build the model with loss="softmax".'
            )
        return original(self, criterion, outputs, targets)

    engine.Engine.compute_loss = compute_loss


def _patch_forward_backward(engine_class: Any, loss: str) -> None:
    """Make `engine_class` reject a `sigma_` or `siamese_` network not built for `loss`."""
    original = engine_class.forward_backward

    @wraps(original)
    def forward_backward(self: Any, batch: Any) -> Any:
        backbone = Backbone.from_network(self.model)
        if (backbone.is_gaussian or backbone.is_siamese) and backbone.network.loss != loss:
            required = "ImageDistributionEngine" if backbone.is_gaussian else "ImageSiameseEngine"
            raise InputError(
                f"{engine_class.__name__} cannot train a model that is built for another loss. "
                f'Use tfusion_plugin.{required}, or build the model with loss="{loss}".'
            )
        return original(self, batch)

    engine_class.forward_backward = forward_backward


@contextmanager
def wrap_dataset_classes(
    data_type: str, names: list[str], postprocess: Callable[[Any], Any]
) -> Iterator[None]:
    """Pass each dataset in `names` through `postprocess` as torchreid constructs it.

    A data manager sums its sources at once, which fails on string ids and on `Path` objects.
    """
    classes = {name: DATASETS[data_type][name] for name in names}
    for name, cls in classes.items():
        DATASETS[data_type][name] = lambda cls=cls, **options: postprocess(cls(**options))
    try:
        yield
    finally:
        DATASETS[data_type].update(classes)


@contextmanager
def accept_legacy_files() -> Iterator[None]:
    """Let `torch.load` read files from before torch 1.6 without executing their pickles.

    torchreid's builders call `torch.load` on such files themselves, for their ImageNet weights.
    """
    original = torch.load

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        is_restricted = kwargs.get("weights_only", True)
        return original(repack_legacy_file(f) if is_restricted else f, *args, **kwargs)

    with override_attribute(torch, "load", load):
        yield


@contextmanager
def silence_onnx_log() -> Iterator[None]:
    """Keep the TorchScript ONNX exporter from printing the whole graph when it fails.

    Every export enables torch's C++ log, whatever `verbose` is. The switch is private: a torch
    without it exports with its default logging.
    """
    setter_name = "_jit_set_onnx_log_enabled"
    set_enabled = getattr(torch._C, setter_name, None)
    is_enabled = getattr(torch._C, "_jit_is_onnx_log_enabled", None)
    with ExitStack() as stack:
        if set_enabled and is_enabled:
            stack.callback(set_enabled, is_enabled())
            set_enabled(False)
            stack.enter_context(override_attribute(torch._C, setter_name, lambda enabled: None))
        yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 on a GPU with all 23 mantissa bits. torch's default, TF32, keeps 10."""
    with (
        override_attribute(torch.backends.cudnn, "allow_tf32", False),
        override_attribute(torch.backends.cuda.matmul, "allow_tf32", False),
    ):
        yield


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its convolution algorithms, as torchreid's script does for the process."""
    with override_attribute(torch.backends.cudnn, "benchmark", True):
        yield
