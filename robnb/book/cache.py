"""Keep slow results on disk, under a key of everything that determines them."""

import dataclasses
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import cloudpickle
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn

from robnb.book.contents import code_digest
from robnb.runtime import default_device
from robnb.storage import cache_folder, replacing

Outcome = TypeVar("Outcome")
Tensors = dict[str, Tensor]
CHUNK = 64  # Inputs between two saves of a resumable call.


def fingerprint(*parts: Any) -> str:
    """Hash tensors by content and the rest by pickle, with the package's code and torch's version.

    A function written in a notebook is pickled with its code, so editing it changes the hash too.
    """
    digest = hashlib.sha256(f"{code_digest()} {torch.__version__} {default_device()}".encode())
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype} {part.shape}".encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(cloudpickle.dumps(part))
    return digest.hexdigest()[:32]


def remember(key: str, compute: Callable[[], Tensors]) -> Tensors:
    """Return the tensors stored under `key`, computing them if they are missing or damaged."""
    path = cache_folder() / "results" / f"{key}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            stored = safetensors.torch.load(path.read_bytes())
            if (checksum := stored.pop("", None)) is not None and checksum.equal(_checksum(stored)):
                return stored
        tensors = {name: value.cpu().contiguous().clone() for name, value in compute().items()}
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors | {"": _checksum(tensors)}))
        return tensors


def _checksum(tensors: Tensors) -> Tensor:
    text = fingerprint(*(tensors[name] for name in sorted(tensors)))
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8)


def resumable(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
    """Wrap `function(model, x, ...)`, which returns a dataclass of per-input tensors, so that an
    interrupted call carries on from the last inputs that it finished."""

    def tensors(outcome: Any) -> Tensors:
        return {name: value for name, value in vars(outcome).items() if isinstance(value, Tensor)}

    def call(model: nn.Module, x: Tensor, *args: Any, **options: Any) -> Outcome:
        task = fingerprint(function, repr(model), *model.state_dict().values(), args, options)

        def solve(chunk: Tensor) -> Tensors:
            key = fingerprint(task, chunk)
            return remember(key, lambda: tensors(function(model, chunk, *args, **options)))

        done = [solve(chunk) for chunk in x.split(CHUNK)]
        empty: Any = function(model, x[:0], *args, **options)
        joined = {name: torch.cat([part[name] for part in done]) for name in tensors(empty)}
        return dataclasses.replace(empty, **joined)

    return call
