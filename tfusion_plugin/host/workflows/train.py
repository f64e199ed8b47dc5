"""`tfusion train`: one run, or one for each seed, stage and fold."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from yacs.config import CfgNode

from tfusion_plugin.adaptation.pseudo_labels import NoPseudoLabelsError
from tfusion_plugin.data.spatiotemporal import RankTriplets, check_batch_size
from tfusion_plugin.errors import InputError
from tfusion_plugin.evaluation.results import FOLD_PREFIX, SEED_PREFIX, Results
from tfusion_plugin.host import distributed
from tfusion_plugin.host.config.loading import reject_unused_options
from tfusion_plugin.host.config.stages import has_stages, split_stages
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.engine.logs import record_run
from tfusion_plugin.host.patches import enable_cudnn_benchmark
from tfusion_plugin.host.workflows.building import build_engine
from tfusion_plugin.host.workflows.folds import (
    check_folds,
    find_trained_weights,
    report_mean_results,
    run_folds,
)
from tfusion_plugin.host.workflows.resolving import resolve_run_config, restore_resumed_keys


def run_training(
    config_file: str | Path = "",
    sources: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
    transforms: Sequence[str] | None = None,
    root: str | Path = "",
    options: Sequence[str] = (),
) -> Results:
    """Train and test, or only test, as torchreid's `scripts/main.py` does.

    Args:
        config_file: A YAML config, or "" for none.
        sources: The datasets to train on, which override the file's.
        targets: The datasets to test on or adapt to, which override the file's.
        transforms: The augmentations, which override the file's.
        root: The directory that holds torchreid's datasets.
        options: KEY VALUE pairs, which override all of the above.

    Returns:
        The content of the final `results.json`.
    """
    flags = {"sources": sources, "targets": targets, "transforms": transforms, "root": root}
    cfg = resolve_run_config(config_file, options, flags)
    reject_unused_options(options, "train", cfg)
    with distributed.join_process_group(cfg.use_gpu), enable_cudnn_benchmark():
        if cfg.train.seeds:
            return _run_seeds(
                cfg, lambda pairs: resolve_run_config(config_file, [*options, *pairs], flags)
            )
        return _run_seed(cfg)


def _run_seeds(cfg: CfgNode, resolve_config: Callable[[list[str]], CfgNode]) -> Results:
    """Repeat the run in a directory for each of `train.seeds`, and average the final results.

    `resolve_config` takes further KEY VALUE pairs. Each seed's config is resolved separately,
    because it depends on the checkpoints in that seed's directory.
    """
    directory = Path(cfg.data.save_dir)
    if cfg.model.resume != "auto" and (cfg.model.resume or cfg.test.evaluate):
        raise InputError(
            f"train.seeds is {cfg.train.seeds}, and each seed has its own checkpoints. Set "
            "model.resume auto to use those, or train.seeds [] to use a single file."
        )
    if not cfg.test.evaluate:
        distributed.run_on_main(lambda: _check_no_single_run(directory))
    with _record_run(cfg):
        all_results = []
        for seed in cfg.train.seeds:
            print(f"=> Seed {seed}")
            pairs = ["train.seeds", "[]", "train.seed", str(seed)]
            pairs += ["data.save_dir", str(directory / f"{SEED_PREFIX}{seed}")]
            all_results.append(_run_seed(resolve_config(pairs)))
        return report_mean_results(all_results, "seeds", directory)


def _check_no_single_run(directory: Path) -> None:
    """Raise if the mean over the seeds would replace the results of a run without seeds."""
    candidates = directory, *directory.glob(f"{FOLD_PREFIX}*/")
    if any(Checkpoints(path).find_newest() for path in candidates):
        raise InputError(
            f"{directory} already holds a run without train.seeds. Choose another data.save_dir, "
            f"or move that run into the subdirectory {SEED_PREFIX}<n> of its train.seed."
        )


def _run_seed(cfg: CfgNode) -> Results:
    """Run all stages and folds of one seed."""
    with _record_run(cfg):
        if cfg.data.folds > 1:
            distributed.run_on_main(lambda: check_folds(cfg))
        if has_stages(cfg) and not cfg.test.evaluate:
            return _run_stages(cfg)
        if cfg.adapt.method and not cfg.test.evaluate:  # the engine would silently round it up
            is_ranking = cfg.adapt.method == "rank"
            group_size = RankTriplets.size if is_ranking else cfg.sampler.num_instances
            check_batch_size(cfg.train.batch_size, group_size, distributed.get_process_count())
        return _run_stage(cfg)


def _record_run(cfg: CfgNode) -> AbstractContextManager[None]:
    return record_run(Path(cfg.data.save_dir), "test" if cfg.test.evaluate else "train", cfg.dump())


def _run_stage(cfg: CfgNode) -> Results:
    return run_folds(cfg, _run_or_test) if cfg.data.folds > 1 else _run_engine(cfg)


def _run_stages(cfg: CfgNode) -> Results:
    """Train on the sources or adapt at half size, then adapt those weights in each fold."""
    first_cfg, second_cfg = split_stages(cfg)
    if cfg.adapt.rounds_after_source:  # the explicit keys belong to the first stage
        second_cfg = restore_resumed_keys(second_cfg)
    _run_stage(first_cfg)

    def adapt_fold(fold_cfg: CfgNode) -> Results:
        fold_cfg.model.load_weights = find_trained_weights(first_cfg, fold_cfg.data.split_id)
        checkpoints = Checkpoints(Path(fold_cfg.data.save_dir))
        distributed.run_on_main(lambda: checkpoints.check_origin(fold_cfg.model.load_weights))
        with _record_run(fold_cfg):
            return _run_or_test(fold_cfg)

    return run_folds(second_cfg, adapt_fold) if cfg.data.folds > 1 else adapt_fold(second_cfg)


def _run_or_test(cfg: CfgNode) -> Results:
    """Run one fold or stage. If it has no pseudo-labels, test its starting weights instead."""
    try:
        return _run_engine(cfg)
    except NoPseudoLabelsError as error:
        print(error)
        cfg.test.evaluate = True
        return _run_engine(cfg)


def _run_engine(cfg: CfgNode) -> Results:
    engine = build_engine(cfg)
    engine.run(
        save_dir=cfg.data.save_dir,
        max_epoch=cfg.train.max_epoch,
        start_epoch=cfg.train.start_epoch,
        print_freq=cfg.train.print_freq,
        fixbase_epoch=cfg.train.fixbase_epoch,
        open_layers=cfg.train.open_layers,
        start_eval=cfg.test.start_eval,
        eval_freq=cfg.test.eval_freq,
        test_only=cfg.test.evaluate,
        dist_metric=cfg.test.dist_metric,
        normalize_feature=cfg.test.normalize_feature,
        visrank=cfg.test.visrank,
        visrank_topk=cfg.test.visrank_topk,
        use_metric_cuhk03=cfg.cuhk03.use_metric_cuhk03,
        ranks=cfg.test.ranks,
    )
    return engine.results
