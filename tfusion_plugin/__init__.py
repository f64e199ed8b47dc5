"""Re-identification that fuses appearance with transit times learned without labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfusion_plugin.data.names import register_time_parser
    from tfusion_plugin.data.spatiotemporal import SpatioTemporalSampler
    from tfusion_plugin.errors import InputError
    from tfusion_plugin.host.data.loaders import spatiotemporal_loader
    from tfusion_plugin.host.engine.adaptation import ImageAdaptationEngine
    from tfusion_plugin.host.engine.muon import Muon
    from tfusion_plugin.host.engine.supervised import ImageDistributionEngine, ImageSiameseEngine
    from tfusion_plugin.host.engine.training import TrainingEngine
    from tfusion_plugin.host.evaluator import FusionEvaluator
    from tfusion_plugin.host.objectives.supervised import Objective, Term
    from tfusion_plugin.host.registration import register, register_backbone
    from tfusion_plugin.host.workflows.embedder import Embedder
    from tfusion_plugin.identification import identify
    from tfusion_plugin.losses.distribution import DistributionLoss
    from tfusion_plugin.losses.ranking import RankingLoss
    from tfusion_plugin.model import FusionModel
    from tfusion_plugin.pipeline.extraction import extract_videos
    from tfusion_plugin.pipeline.live import LivePipeline
    from tfusion_plugin.registry.registry import Registry
    from tfusion_plugin.retrieval.metrics import evaluate
    from tfusion_plugin.settings import FusionSettings
    from tfusion_plugin.sightings import Sightings

# Imported on first use: torch takes seconds to load, and `tfusion --help` does not need it.
_EXPORT_MODULES = {
    "DistributionLoss": "losses.distribution",
    "Embedder": "host.workflows.embedder",
    "FusionEvaluator": "host.evaluator",
    "FusionModel": "model",
    "FusionSettings": "settings",
    "ImageAdaptationEngine": "host.engine.adaptation",
    "ImageDistributionEngine": "host.engine.supervised",
    "ImageSiameseEngine": "host.engine.supervised",
    "InputError": "errors",
    "LivePipeline": "pipeline.live",
    "Muon": "host.engine.muon",
    "Objective": "host.objectives.supervised",
    "RankingLoss": "losses.ranking",
    "Registry": "registry.registry",
    "Sightings": "sightings",
    "SpatioTemporalSampler": "data.spatiotemporal",
    "Term": "host.objectives.supervised",
    "TrainingEngine": "host.engine.training",
    "evaluate": "retrieval.metrics",
    "extract_videos": "pipeline.extraction",
    "identify": "identification",
    "register": "host.registration",
    "register_backbone": "host.registration",
    "register_time_parser": "data.names",
    "spatiotemporal_loader": "host.data.loaders",
}
__all__ = [
    "DistributionLoss",
    "Embedder",
    "FusionEvaluator",
    "FusionModel",
    "FusionSettings",
    "ImageAdaptationEngine",
    "ImageDistributionEngine",
    "ImageSiameseEngine",
    "InputError",
    "LivePipeline",
    "Muon",
    "Objective",
    "RankingLoss",
    "Registry",
    "Sightings",
    "SpatioTemporalSampler",
    "Term",
    "TrainingEngine",
    "evaluate",
    "extract_videos",
    "identify",
    "register",
    "register_backbone",
    "register_time_parser",
    "spatiotemporal_loader",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
