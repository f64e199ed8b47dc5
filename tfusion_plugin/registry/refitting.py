"""When a registry refits its model, on which tracklets, and which clusters that revises."""

import numpy as np
import torch

from tfusion_plugin.registry.clusters import apply_clusters
from tfusion_plugin.registry.matching import match_tracklets
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.retention import compute_ages
from tfusion_plugin.registry.table import TrackletTable


def is_refit_due(table: TrackletTable, model: RegistryModel) -> bool:
    """Check whether the tracklets have grown enough since the fit, in total or in one camera."""
    config, old_count = table.config, int(table["id"].searchsorted(model.latest_id, "right"))
    first_of_track = np.unique(table["track"][old_count:], return_index=True)[1]
    fitted_counts = model.linker.transit.transits.track_counts
    new_counts = np.bincount(
        table["camera_index"][old_count:][first_of_track], minlength=len(fitted_counts)
    )
    threshold = min(config.refit_growth * (old_count + table.evicted_count), config.refit_window)
    has_grown = not model.latest_id or len(table) - old_count >= threshold
    return has_grown or any(new_counts >= 2 * fitted_counts + config.min_fit_track_count)


def is_model_expiring(table: TrackletTable, model: RegistryModel) -> bool:
    """Check whether a training tracklet will soon expire, which would delete the model."""
    indices = table.find_indices(model.training_ids)
    return bool((compute_ages(table, indices[indices >= 0]) > table.config.max_model_age).any())


def refit_model(
    table: TrackletTable, model: RegistryModel | None, indices: np.ndarray, device: torch.device
) -> RegistryModel:
    """Fit and save a model on the window around `indices`, and recluster that window."""
    model, window, people = RegistryModel.fit(table, select_window(table, model, indices), device)
    model.save(table.file)
    model.index(table, np.arange(len(table)))
    apply_clusters(table, window, people)
    if len(window) < len(table):
        match_tracklets(table, model, indices, device)
    return model


def select_window(
    table: TrackletTable, model: RegistryModel | None, indices: np.ndarray
) -> np.ndarray:
    """Select the tracklets at `indices`, those newer than `model`, and their neighbours in time."""
    is_required = table["id"] > (model.latest_id if model and model.latest_id else np.inf)
    is_required[indices] = True
    order, window_size = table.sort_by_start(), table.config.refit_window
    order = order[(is_required | (compute_ages(table) < table.config.max_fit_age))[order]]
    rank, required = np.arange(len(order)), np.flatnonzero(is_required[order])
    following = required.searchsorted(rank)
    nearest = required[np.stack([following - 1, following]).clip(0, len(required) - 1)]
    by_distance = np.abs(nearest - rank).min(0).argsort(kind="stable")
    return order[np.sort(by_distance[: max(window_size, len(required) + window_size // 8)])]
