"""`tfusion export`: writing a network as an ONNX file, verified against torch's outputs."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import onnx

from tfusion_plugin.errors import InputError
from tfusion_plugin.host.config.loading import reject_unused_options
from tfusion_plugin.host.models.files import is_onnx
from tfusion_plugin.host.models.onnx_files import IDENTITY_NORMALIZATION
from tfusion_plugin.host.models.weights import compute_fingerprint
from tfusion_plugin.host.patches import silence_onnx_log
from tfusion_plugin.host.workflows.network import build_configured_network
from tfusion_plugin.host.workflows.resolving import resolve_inference_config
from tfusion_plugin.models.exporting import TOLERANCE, ExportWrapper
from tfusion_plugin.storage.atomic import write_atomically
from tfusion_plugin.storage.outputs import ONNX, check_output


def export_network(out: Path, config_file: str | Path = "", options: Sequence[str] = ()) -> None:
    """Export the configured network, including its normalization, to the ONNX file `out`."""
    check_output(out, ONNX)
    reject_unused_options(options, "export")
    cfg = resolve_inference_config(config_file, options)
    if is_onnx(cfg.model.load_weights):
        raise InputError(f"{cfg.model.load_weights} is already an ONNX file. Pass a checkpoint.")
    network, (height, width) = build_configured_network(cfg), (cfg.data.height, cfg.data.width)
    mean, std = normalization = cfg.data.norm_mean, cfg.data.norm_std
    exported = ExportWrapper(network, (height, width), normalization)
    model = onnx.load_from_string(_export_graph(exported, cfg.model.name))
    metadata = dict(zip(IDENTITY_NORMALIZATION, map(json.dumps, normalization), strict=True))
    metadata["network"] = compute_fingerprint(network, (height, width), [*mean, *std])
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(out) as file:
        file.write(model.SerializeToString())
    outputs = (f"{name} [batch, {rows.shape[1]}]" for name, rows in exported.expected.items())
    print(f"Wrote {out}: RGB images [batch, 3, {height}, {width}] from 0 to 1")
    print(f"give {', '.join(outputs)}. onnxruntime agrees with torch to within {TOLERANCE:g}.")


def _export_graph(exported: ExportWrapper, name: str) -> bytes:
    """Return the serialized graph of the first exporter whose outputs match torch's."""
    fallback_exporters = [exported.compile_graph] if find_spec("onnxscript") else []
    for exporter in (exported.trace_graph, *fallback_exporters):
        try:
            with silence_onnx_log():
                exported.verify_graph(graph := exporter())
            return graph
        except Exception as error:  # each exporter has errors of its own
            failure = error
    reason = str(failure).partition("\n")[0]
    fix = "Upgrade torch and onnxscript" if fallback_exporters else "Run pip install '.[onnx]'"
    raise InputError(
        f"Cannot export {name}, so nothing is written: {reason}. {fix}, or choose another network."
    ) from failure
