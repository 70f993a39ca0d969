"""Rewrite a network for speed in half precision. The result is a slightly different classifier."""

import copy
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from robnb.core.arguments import Array, as_tensor
from robnb.core.contract import agrees, evaluating
from robnb.core.devices import placement
from robnb.core.exported import ordinary
from robnb.core.fallbacks import note_once
from robnb.core.seeds import drawing, seeded

RELUS = (functional.relu, functional.relu_, torch.relu, torch.relu_, "relu", "relu_")
SUMS = (operator.add, torch.add, "add")
NARROW = 32  # Tensor cores idle on convolutions with fewer input channels than this.


def half_type(device: torch.device) -> torch.dtype:
    """Return float16 on a GPU, and on a CPU bfloat16 if it has such instructions, else float32."""
    if device.type != "cpu":
        return torch.float16
    has = torch.cpu.get_capabilities()
    return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else torch.float32


def cpu_bfloat16(wanted: bool = True) -> AbstractContextManager:
    """Return a context in which the CPU multiplies in bfloat16, if it has such instructions."""
    fast = wanted and half_type(torch.device("cpu")) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16) if fast else nullcontext()


def half_precision(model: nn.Module, shape: Sequence[int], x: Array | None = None) -> nn.Module:
    """Return the copy of `model` that `precision="half"` certifies.

    Its weights have `half_type`. Where the model can be traced, and the rewritten network agrees
    with it, BatchNorm is folded and each convolution absorbs its sum and ReLU.

    Parameters
    ----------
    model
        Any module. It is not changed.
    shape
        The shape of one input.
    x
        A few inputs (batch, *shape) on which to compare the two. By default, random ones.

    Examples
    --------
    >>> from robnb import models
    >>> half = half_precision(models.convnet(), (1, 28, 28))
    """
    with seeded(0, "half precision", torch.device("cpu")):
        probe = torch.rand(2, *shape) if x is None else as_tensor(x)
    model = ordinary(model)
    device, dtype = placement(model, probe)
    half = half_type(device)
    with evaluating(model), torch.no_grad(), seeded(0, "half precision", device):
        try:
            return _rewritten(model, probe.to(device, dtype), half)
        except Exception as error:  # Tracing runs the user's forward on stand-ins.
            if any(isinstance(module, nn.Conv2d) for module in model.modules()):
                note_once(f"The half-precision network is not fused: {error}".partition("\n")[0])
            return copy.deepcopy(model).to(half)


def _rewritten(model: nn.Module, probe: Tensor, half: torch.dtype) -> nn.Module:
    # A trace leaves out hooks, whose effect may be too small for the probe to notice.
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        raise ValueError("it has hooks")
    traced, drew = drawing(lambda: fx.symbolic_trace(copy.deepcopy(model)), probe.device)
    if drew:
        raise ValueError("a trace would freeze its random numbers")
    _fuse(traced, probe.clone())
    traced.to(memory_format=torch.channels_last)
    if not agrees(traced, model, probe):
        raise ValueError("its outputs would change")
    traced.to(half)(probe.to(half, copy=True))  # A layer may lack a half-precision kernel.
    return traced


class FusedConvolution(nn.Module):
    """relu(convolution(x) + shortcut), which cuDNN computes in one pass over memory.

    A narrow convolution treats `pack` neighbouring pixels as one pixel with more channels. That
    costs nothing in channels-last memory, and makes ResNet-110's first stage four times faster.
    """

    def __init__(self, layer: nn.Conv2d, width: int) -> None:
        super().__init__()
        self.stride, self.dilation = layer.stride, layer.dilation
        self.padding = [int(side) for side in layer.padding]
        weight, pad, pack = layer.weight, self.padding[1], max(NARROW // layer.in_channels, 1)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
        keeps_width = (self.stride[1], self.dilation[1], weight.shape[3]) == (1, 1, 2 * pad + 1)
        self.pack = pack if keeps_width and pack <= 4 and width % pack == 0 else 1
        if self.pack > 1:
            self.padding[1] = -(-pad // pack)
            margin = self.padding[1] * pack - pad
            rows = [
                functional.pad(weight, (margin + i, margin + pack - 1 - i)) for i in range(pack)
            ]
            weight = torch.cat(rows).unflatten(3, (-1, pack)).permute(0, 4, 1, 2, 3).flatten(1, 2)
            bias = bias.repeat(pack)
        self.weight, self.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x, rest = self._regroup(x, self.pack), (self.bias, self.stride, self.padding, self.dilation)
        shortcut = None if shortcut is None else self._regroup(shortcut, self.pack)
        if not x.is_cuda:
            y = torch.conv2d(x, self.weight, *rest)
            y = (y if shortcut is None else y.add_(shortcut)).relu_()
        elif shortcut is None:
            y = torch.cudnn_convolution_relu(x, self.weight, *rest, 1)
        else:
            y = torch.cudnn_convolution_add_relu(x, self.weight, shortcut, 1, *rest, 1)
        return self._regroup(y, 1 / self.pack)

    def _regroup(self, x: Tensor, factor: float) -> Tensor:
        if self.pack == 1:
            return x
        count, channels, height, _ = x.shape
        pixels = x.permute(0, 2, 3, 1).reshape(count, height, -1, round(channels * factor))
        return pixels.permute(0, 3, 1, 2)


def _fuse(traced: fx.GraphModule, probe: Tensor) -> None:
    graph, interpreter = traced.graph, fx.Interpreter(traced, garbage_collect_values=False)
    interpreter.run(probe)
    shapes: dict[Any, Any] = {n: getattr(v, "shape", None) for n, v in interpreter.env.items()}

    def layer(node: Any) -> Any:
        return traced.get_submodule(node.target) if node.op == "call_module" else None

    def follower(node: fx.Node, matches: Callable[[fx.Node], bool]) -> fx.Node | None:
        users = list(node.users)
        return users[0] if len(users) == 1 and matches(users[0]) else None

    def is_norm(node: fx.Node) -> bool:
        return type(layer(node)) is nn.BatchNorm2d and layer(node).running_mean is not None

    def is_sum(node: fx.Node) -> bool:
        terms = [shapes[term] for term in node.all_input_nodes]
        is_call = node.op != "call_module" and not node.kwargs
        return is_call and node.target in SUMS and terms == [shapes[node]] * 2

    def is_relu(node: fx.Node) -> bool:
        return type(layer(node)) is nn.ReLU if layer(node) is not None else node.target in RELUS

    def bypass(node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)

    for node in [node for node in graph.nodes if type(layer(node)) is nn.Identity]:
        bypass(node)
    convolutions = [node for node in graph.nodes if type(layer(node)) is nn.Conv2d]
    for node in convolutions:  # Each call gets a layer of its own, since one may serve several.
        if norm := follower(node, is_norm):
            own = nn.utils.fuse_conv_bn_eval(layer(node), layer(norm))
            bypass(norm)
        else:
            own = copy.deepcopy(layer(node))
        node.target = f"fused_{node.name}"
        traced.add_submodule(node.target, own)
    for node in convolutions:
        own, total = layer(node), follower(node, is_sum)
        relu = follower(total or node, is_relu)
        if (
            not relu
            or own.groups > 1
            or own.padding_mode != "zeros"
            or isinstance(own.padding, str)
        ):
            continue
        shortcut = [term for term in total.all_input_nodes if term is not node] if total else []
        if shortcut and shortcut[0] in convolutions and len(shortcut[0].users) == 1:
            other = layer(shortcut[0])  # Taking over its bias saves a pass over its output.
            if other.bias is not None and own.bias is not None:
                own.bias, other.bias = nn.Parameter(own.bias + other.bias), None
        traced.add_submodule(node.target, FusedConvolution(own, shapes[node][-1]))
        relu.op, relu.target, relu.kwargs = "call_module", node.target, {}
        relu.args = (*node.all_input_nodes, *shortcut)
        for absorbed in filter(None, (total, node)):
            graph.erase_node(absorbed)
    traced.delete_all_unused_submodules()
    traced.recompile()
