"""Small networks that were trained on one generator: their files, and their copies on its device."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..utils.description import signs_digest
from ..utils.files import check_format, check_tensors, open_tensors, write_tensors
from .generator import Generator

VERSION = 1
Network = TypeVar("Network", bound=nn.Module)


def model_identity(model: Generator, name: str) -> dict[str, str]:
    """Return the metadata that ties an auxiliary file to this model.

    `fingerprint` covers one tensor, and is all that files of release 0.1.0 have. `signs` covers every weight.
    """
    width = str(model.config.dim)
    return {"model": name, "fingerprint": model.fingerprint(), "signs": signs_digest(model), "width": width}


def check_identity(what: object, identity: dict[str, str], model: Generator, other_weights: bool = False) -> None:
    """Raise if `what` was made for a model of another width, or for other weights unless `other_weights` is set."""
    if str(identity.get("width")) != str(model.config.dim):
        made_for = f"{identity.get('model')}, of width {identity.get('width')}"
        raise ValueError(f"{what} was made for {made_for}; this model's width is {model.config.dim}")
    if other_weights or model.device.type == "meta":  # an estimate's model has no weights
        return
    has_other_signs = "signs" in identity and identity["signs"] != signs_digest(model)
    if has_other_signs or identity.get("fingerprint") != model.fingerprint():
        cure = "make it again for these, or pass other_weights=True (--other-weights)"
        raise ValueError(f"{what} was made for {identity.get('model')}, whose weights differ from these: {cure}")


def save_auxiliary(path: Path, kind: str, network: nn.Module, metadata: dict[str, Any]) -> None:
    tensors = {name: x.half() for name, x in network.state_dict().items()}
    write_tensors(path, tensors, {"format": kind, "version": VERSION, **metadata})


class AuxiliaryNetwork(Generic[Network]):
    """A small network loaded from a file. `build` constructs the empty module from the file's metadata."""

    def __init__(
        self, path: str | os.PathLike[str], kind: str, build: Callable[[dict[str, str]], Network], other_weights: bool
    ) -> None:
        self._other_weights = other_weights
        self.path = Path(path).expanduser()
        file = open_tensors(self.path)
        check_format(self.path, file.metadata(), kind, VERSION)
        self.metadata: dict[str, str] = file.metadata()
        try:
            with torch.device("meta"):
                self.network = build(self.metadata)
        except (KeyError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{self.path} has damaged metadata: {error!r}") from None
        tensors = {name: file.get_tensor(name).to(torch.float32, copy=True) for name in file.keys()}  # noqa: SIM118
        found = {name: list(x.shape) for name, x in tensors.items()}
        wanted = {name: list(x.shape) for name, x in self.network.state_dict().items()}
        check_tensors(self.path, found, wanted)
        self.network.load_state_dict(tensors, assign=True)
        self.network.requires_grad_(False)
        self._copies: dict[tuple[torch.device, torch.dtype], Network] = {}

    def check(self, model: Generator) -> None:
        check_identity(self.path, self.metadata, model, self._other_weights)

    def described(self) -> dict[str, Any]:
        return {"weights": self.network}

    def like(self, x: Tensor) -> Network:
        """Return a cached copy of the network, on the device and in the dtype of x."""
        if (x.device, x.dtype) not in self._copies:
            self._copies[x.device, x.dtype] = copy.deepcopy(self.network).to(x.device, x.dtype)
        return self._copies[x.device, x.dtype]
