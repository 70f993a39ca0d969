"""A tensor without values, which stands for an affine function of the input and of activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from robnb.lipschitz.affine import Affine, rows_of


class Symbol(Tensor):
    """PyTorch hands every ATen operation on a `Symbol` to the rule of that name.

    As in a real tensor, views share a `memory`, and `positions` says where each entry lies in it.
    A symbol has no values to read, so a model cannot branch on its input without being refused.
    """

    rules: ClassVar[dict[str, Callable[..., Any]]] = {}
    memory: list[Affine]
    positions: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, memory: list[Affine], positions: Tensor, like: Tensor) -> "Symbol":
        self = Tensor._make_wrapper_subclass(
            cls, positions.shape, positions.stride(), dtype=like.dtype, device=like.device
        )
        self.memory, self.positions = memory, positions
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbol{tuple(self.shape)}"

    def _is_whole(self) -> bool:
        return self.positions.is_contiguous() and self.numel() == self.memory[0].size

    def vector(self) -> Affine:
        """Return the entries, flattened."""
        whole = self.memory[0]
        return whole if self._is_whole() else whole.gathered(self.positions.numpy())

    def overwrite(self, new: Affine) -> "Symbol":
        """Change the entries in place, so that every view of them sees it."""
        if not self._is_whole():
            old = self.memory[0]
            put = rows_of(self.positions.numpy().reshape(-1, 1), 1.0, old.size).T.tocsr()
            new = old.scaled(1 - put.sum(1)) + new.mapped(put)
        self.memory[0] = new
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = op._schema.name.removeprefix("aten::"), kwargs or {}
        if name in cls.rules:
            return cls.rules[name](op, *args, **kwargs)
        in_place = name.endswith("_") and torch.Tag.inplace_view not in op.tags
        if in_place and name[:-1] in cls.rules and isinstance(args[0], Symbol):
            return args[0].overwrite(cls.rules[name[:-1]](op, *args, **kwargs).vector())
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise refusal(op)


def refusal(op: Any, detail: str = "") -> NotImplementedError:
    return NotImplementedError(f"cannot bound the operation {op._schema.name}{detail}")


def numbered(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(tuple(shape))


def symbol(vector: Affine, shape: Sequence[int], like: Tensor) -> Symbol:
    return Symbol([vector], numbered(shape), like)


def places_in(shape: Sequence[int]) -> np.ndarray | None:
    """Return each entry's row and column, if `shape` is that of a batch of feature maps."""
    if len(shape) < 3:
        return None
    grid = np.indices(shape[-2:] if len(shape) > 3 else (1, shape[-1])).reshape(2, -1).T
    return np.tile(grid, (math.prod(shape) // len(grid), 1))
