"""Running several splits of a dataset, such as GRID's ten, and averaging their results."""

from collections.abc import Callable, Sequence
from pathlib import Path

from yacs.config import CfgNode

from tfusion_plugin.columns import SPLITS
from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.results import Results, average_results, write_results
from tfusion_plugin.evaluation.runs import summarize_results
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.stages import get_fold_directory
from tfusion_plugin.host.data.datamanager import load_dataset
from tfusion_plugin.host.data.manifests import is_manifest
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.registration import get_model_builder
from tfusion_plugin.host.workflows.building import get_dataset_options
from tfusion_plugin.report.runs import format_run_summary


def check_folds(cfg: CfgNode) -> None:
    """Raise an InputError unless every target has `data.folds` different splits."""
    get_model_builder(cfg.model.name)  # a mistyped name is reported before any download
    split_ids = range(cfg.data.split_id, cfg.data.split_id + cfg.data.folds)
    for target in cfg.data.targets:
        splits = (_describe_split(cfg, target, split_id) for split_id in split_ids)
        split_count = 1 if is_manifest(target) else len(set(splits))
        if split_count < cfg.data.folds:
            raise InputError(
                f"data.folds is {cfg.data.folds}, but {target} has only "
                f"{'one split' if split_count == 1 else f'{split_count} splits'}, so folds would "
                f"repeat one another. Set data.folds {split_count}."
            )


def _describe_split(cfg: CfgNode, target: str, split_id: int) -> tuple[frozenset[str], ...]:
    options = get_dataset_options(cfg) | {"split_id": split_id}
    dataset = load_dataset(target, cfg.data.type, options)
    return tuple(frozenset(map(repr, getattr(dataset, name))) for name in SPLITS)


def run_folds(cfg: CfgNode, run_fold: Callable[[CfgNode], Results]) -> Results:
    """Call `run_fold` for `data.folds` splits from `data.split_id` on, and average the results.

    A network that never trains on a target is the same in every fold, so it is trained only once.
    """
    trains_on_target = cfg.adapt.method or {*cfg.data.sources} & {*cfg.data.targets}
    fold_cfg, fold_results = cfg.clone(), []
    for split_id in range(cfg.data.split_id, cfg.data.split_id + cfg.data.folds):
        fold_cfg.data.split_id = split_id
        fold_cfg.data.save_dir = str(get_fold_directory(cfg, split_id))
        print(f"=> Fold {split_id}")
        fold_results.append(run_fold(fold_cfg.clone()))
        if not trains_on_target and (not cfg.test.evaluate or cfg.model.resume == "auto"):
            fold_cfg.test.evaluate = True
            fold_cfg.model.resume = find_trained_weights(cfg, split_id)

    return report_mean_results(fold_results, "folds", Path(cfg.data.save_dir))


def report_mean_results(all_results: Sequence[Results], unit: str, directory: Path) -> Results:
    """Write the mean of `all_results` to `directory`, and print it. `unit` is folds or seeds."""
    means = average_results(all_results)
    if distributed.is_main():
        write_results(means, directory)
    if means:  # a target without labelled queries has no results
        summary = summarize_results([all_results])
        print(f"=> In percent, the mean of {len(all_results)} {unit} ± their standard deviation")
        print(format_run_summary(summary.drop(columns=["seeds", "folds"])), end="")
    return means


def find_trained_weights(cfg: CfgNode, split_id: int) -> str:
    """Return the newest checkpoint of the fold `split_id`, or else that of the first fold."""
    fold_path, first_fold_path = (
        Checkpoints(get_fold_directory(cfg, index)).find_newest()
        for index in (split_id, cfg.data.split_id)
    )
    return str(distributed.broadcast_from_main(fold_path or first_fold_path))
