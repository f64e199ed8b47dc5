"""Folding each batch norm into the preceding convolution, which speeds up inference."""

from collections import Counter
from copy import deepcopy

from torch import fx, nn
from torch.nn.utils import fuse_conv_bn_eval


def fold_batch_norms(network: nn.Module) -> nn.Module:
    """Return a folded copy of `network` in eval mode, with the same class and outputs.

    torch's own pass returns an fx graph, which loses the network's methods and arguments.
    """
    wrapper = nn.Sequential(deepcopy(network)).eval()  # so that `forward` uses its defaults
    try:
        graph = fx.Tracer().trace(wrapper)
    except Exception:  # `forward` has data-dependent control flow, so the graph is unknown
        return wrapper[0]
    calls = [node for node in graph.nodes if node.op == "call_module"]
    call_counts = Counter(node.target for node in calls)
    layers = {
        node: wrapper.get_submodule(node.target) for node in calls if call_counts[node.target] == 1
    }
    for node, norm in layers.items():
        if type(norm) is nn.BatchNorm2d and norm.track_running_stats:
            (source,) = node.all_input_nodes
            if type(conv := layers.get(source)) is nn.Conv2d and len(source.users) == 1:
                wrapper.set_submodule(source.target, fuse_conv_bn_eval(conv, norm))
                wrapper.set_submodule(node.target, nn.Identity())
    return wrapper[0]
