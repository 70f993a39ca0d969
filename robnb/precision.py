"""Rewrite a network for speed in half precision. The result is a slightly different classifier."""

import copy
import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

RELUS = (functional.relu, functional.relu_, torch.relu, torch.relu_, "relu", "relu_")
SUMS = (operator.add, torch.add, "add")


class FusedConvolution(nn.Module):
    """relu(convolution(x) + shortcut), which cuDNN computes in one pass over memory."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        c = self.convolution
        if not (x.is_cuda and torch.backends.cudnn.enabled):
            return torch.relu(c(x) if shortcut is None else c(x) + shortcut)
        rest = c.bias, c.stride, c.padding, c.dilation, c.groups
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, c.weight, *rest)  # type: ignore[arg-type]
        return torch.cudnn_convolution_add_relu(x, c.weight, shortcut, 1, *rest)  # type: ignore[arg-type]


def half_precision(model: nn.Module, example: Tensor) -> nn.Module:
    """Return the float16 copy of `model` that `precision="half"` samples and certifies."""
    model = copy.deepcopy(model).eval()
    traced = fx.symbolic_trace(model)
    with torch.no_grad():
        ShapeProp(traced).propagate(example)
    _fuse(traced)
    return traced.half().to(memory_format=torch.channels_last)


def _fuse(traced: fx.GraphModule) -> None:
    def layer(node: fx.Node) -> nn.Module | None:
        return traced.get_submodule(str(node.target)) if node.op == "call_module" else None

    def follower(node: fx.Node, matches: Callable[[fx.Node], bool]) -> fx.Node | None:
        users = list(node.users)
        return users[0] if len(users) == 1 and matches(users[0]) else None

    def is_sum(node: fx.Node) -> bool:
        shapes = [arg.meta.get("tensor_meta") for arg in node.all_input_nodes]
        return (
            node.target in SUMS
            and not node.kwargs
            and len(shapes) == 2
            and None not in shapes
            and shapes[0].shape == shapes[1].shape
        )

    def is_relu(node: fx.Node) -> bool:
        return type(layer(node)) is nn.ReLU or (layer(node) is None and node.target in RELUS)

    def is_norm(node: fx.Node) -> bool:
        return type(layer(node)) is nn.BatchNorm2d and layer(node).running_mean is not None

    graph = traced.graph
    for node in list(graph.nodes):
        if type(layer(node)) in (nn.Identity, nn.Dropout):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    convolutions = [n for n in graph.nodes if type(layer(n)) is nn.Conv2d]
    for node in convolutions:
        convolution = copy.deepcopy(layer(node))
        if norm := follower(node, is_norm):
            convolution = nn.utils.fuse_conv_bn_eval(convolution, layer(norm))
            norm.replace_all_uses_with(node)
            graph.erase_node(norm)
        node.target = f"fused_{node.name}"
        traced.add_submodule(node.target, convolution)
    for node in convolutions:
        total = follower(node, is_sum)
        if relu := follower(total or node, is_relu):
            shortcut = [arg for arg in total.all_input_nodes if arg is not node] if total else []
            if shortcut and type(layer(shortcut[0])) is nn.Conv2d and len(shortcut[0].users) == 1:
                layer(node).bias.data += layer(shortcut[0]).bias.data
                layer(shortcut[0]).bias = None
            traced.add_submodule(node.target, FusedConvolution(layer(node)))
            relu.op, relu.target, relu.kwargs = "call_module", node.target, {}
            relu.args = (node.args[0], *shortcut)
            for dead in filter(None, (total, node)):
                graph.erase_node(dead)
    traced.delete_all_unused_submodules()
    traced.recompile()
