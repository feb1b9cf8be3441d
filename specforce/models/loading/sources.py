"""Weights as they are published: folders, single files and live state dicts, read one tensor at a time."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.checks import FLOATS
from ...utils.files import check_no_pointer, open_tensors, read_json
from ...utils.inputs import note_read

WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_layer)\.")
PREFIXES = re.compile(r"^((base_model|model|module|diffusion_model|transformer)\.)+")
FROM_DIFFUSERS = {
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_([qkv])\.": r".\1.",
    r"(?<!refiner\.blocks\.\d)\.norm2\.": ".norm3.",
    r"\.ffn\.net\.(\d)(\.proj)?\.": r".ffn.\1.",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"^proj_out\.": "head.head.",
    r"^condition_embedder\.(time|text)_embedder\.linear_1\.": r"\1_embedding.0.",
    r"^condition_embedder\.(time|text)_embedder\.linear_2\.": r"\1_embedding.2.",
    r"^condition_embedder\.time_proj\.": "time_projection.1.",
}
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")  # in ComfyUI's markers
WEIGHT_SCALES = ("scale_weight", "weight_scale")
LAYER_MARKER = "comfy_quant"
HEADER_MARKER = "_quantization_metadata"
UNUSED = ("scaled_fp8", "scale_input", "input_scale", LAYER_MARKER)  # activations are not quantised here
TORCHAO_ENTRIES = ("_weight_qdata", "weight:qdata")  # in its safetensors files
WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "model.safetensors")
SUBFOLDERS = ("", "transformer", "transformers", "ar_distilled_action_model")  # the last is HY-WorldPlay's
ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")  # PEFT's and diffusers'
ADAPTER_FILES = [stem + suffix for suffix in (".safetensors", ".bin") for stem in ADAPTER_STEMS]
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".gguf")
Source = str | os.PathLike[str] | Mapping[str, Any] | nn.Module
GENERATORS = ("generator", "generator_ema", "model")
ADAPTERS = ("generator_lora",)
WITHOUT_EFFECT = ("architectures", "dtype", "gradient_checkpointing", "torch_dtype", "transformers_version")
REOPENINGS = 32  # a mapped file's pages count as this process's memory until it is closed, so it is reopened this often


def wan_name(name: str) -> str:
    """Return a tensor's name without training code's wrappers and prefixes, and in Wan's naming, not diffusers'."""
    name = PREFIXES.sub("", WRAPPERS.sub("", name))
    for pattern, replacement in FROM_DIFFUSERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def refusal(origin: object, kind: str) -> ValueError:
    return ValueError(f"{origin} is {kind}, which cannot be loaded: use the model's 16-bit or FP8 weights")


def take_scales(origin: object, shapes: dict[str, list[int]]) -> dict[str, str]:
    """Remove the scales and markers from `shapes`, and return the name of each scaled weight's scale."""
    scales: dict[str, str] = {}
    for name in list(shapes):
        layer, _, part = name.rpartition(".")
        weight = f"{layer}.weight"
        if part in TORCHAO_ENTRIES:
            raise refusal(origin, "quantised by torchao")
        if part in UNUSED:
            del shapes[name]
        elif part in WEIGHT_SCALES and shapes.get(weight) and weight not in scales:
            shape = shapes.pop(name)
            count = torch.Size(shape).numel()
            if count != 1 and not count == shape[0] == shapes[weight][0]:
                raise refusal(origin, f"quantised in blocks ({name} is {shape})")
            scales[weight] = name
    return scales


def model_files(path: Path) -> tuple[list[Path], Path | None]:
    """Return the weight files of a checkpoint's file or folder, and its config if it has one."""
    if not path.is_dir():
        return [path], _config(path.parent) if path.name in WEIGHT_FILES else None
    for folder in (path / name for name in SUBFOLDERS):
        for name in WEIGHT_FILES:
            if (index := folder / f"{name}.index.json").is_file():
                return _shards(index), _config(folder)
            if (folder / name).is_file():
                return [folder / name], _config(folder)
    return [_only(path, _weight_files(path), f"{' or '.join(WEIGHT_FILES)}, and no index of shards")], _config(path)


def adapter_file(folder: Path) -> Path:
    for name in ADAPTER_FILES:
        if (folder / name).is_file():
            return folder / name
    # PEFT saves any adapter but "default" in a subfolder.
    named = [file for name in ADAPTER_FILES for file in sorted(folder.glob(f"*/{name}"))]
    return _only(folder, named or _weight_files(folder), " or ".join(ADAPTER_FILES[:2]))


def _config(folder: Path) -> Path | None:
    return config if (config := folder / "config.json").is_file() else None


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != ".")


def _only(folder: Path, files: list[Path], usual: str) -> Path:
    if len(files) != 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:6])
        raise FileNotFoundError(f"{folder} has no {usual}" + (f": give the path of one of {names}" if files else ""))
    return files[0]


def _shards(index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(name and Path(str(name)).name == name for name in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensors to files in its own folder")
    return [index.with_name(name) for name in sorted(set(shards.values()))]


class Weights:
    """The tensors of a source, under Wan's names. `entries` are the keys under which a dict may keep its state dict."""

    def __init__(self, source: Source, entries: tuple[str, ...], entry: str | None = None) -> None:
        self.config: Path | None = None
        self.live_config: dict[str, Any] = _live_config(source)
        self.files: list[Path] = []
        self.metadata: dict[str, str] = {}  # the headers of safetensors files, or the numbers beside a state dict
        self.held_entries: set[str] = set()  # all the state dicts that the source holds by name
        self.origin: object = "the module" if isinstance(source, nn.Module) else "the state dict"
        loaders: list[Callable[[], Any]]
        if isinstance(source, Mapping | nn.Module):
            tensors = source.state_dict() if isinstance(source, nn.Module) else source
            loaders = [lambda: tensors]
        elif isinstance(source, str | os.PathLike):
            self.origin = path = Path(source).expanduser()
            self.files, self.config = model_files(path)
            loaders = [partial(_open, file) for file in self.files]
        else:
            raise TypeError(f"weights must be a path, a state dict or a module; got {type(source).__name__}")

        self.shapes: dict[str, list[int]] = {}
        self._places: dict[str, tuple[Callable[[], Any], str]] = {}
        self._wanted = (entry,) if entry else entries
        for loader in loaders:
            self._list(loader)
        self._quota = sum(torch.Size(shape).numel() for shape in self.shapes.values()) // REOPENINGS
        self._opened: dict[Callable[[], Any], Any] = {}
        self._read = 0
        self._scales: dict[str, str] = {}
        self._check_markers()
        self._scales = take_scales(self.origin, self.shapes)

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def read(self, name: str, any_dtype: bool = False) -> Tensor:
        """Read a tensor as floats of 16 bits or more. FP8 is returned as float32, times its scale if it has one."""
        loader, stored = self._places[name]
        if self._read > max(self._quota, 1 << 22):
            self._opened = {}
            self._read = 0
        if loader not in self._opened:
            self._opened[loader] = _entry(loader(), self.origin, self._wanted)
        opened = self._opened[loader]
        tensor = (opened[stored] if isinstance(opened, Mapping) else opened.get_tensor(stored)).detach()
        if not any_dtype and tensor.dtype not in (*FLOATS, *FP8, torch.float64):
            raise ValueError(f"{stored} in {self.origin} must be a float of 8 bits or more; got {tensor.dtype}")
        self._read += tensor.numel()
        if name in self._scales:
            scale = self.read(self._scales[name]).to(tensor.device, torch.float32)
            return tensor.float() * scale.reshape(-1, *[1] * (tensor.ndim - 1))
        return tensor.float() if tensor.dtype in FP8 else tensor

    def _list(self, loader: Callable[[], Any]) -> None:
        content = loader()
        if isinstance(content, Mapping):
            self.held_entries |= {name for name, value in content.items() if isinstance(value, Mapping)}
            self.metadata |= {str(name): str(value) for name, value in content.items() if isinstance(value, Real)}
        else:
            self.metadata |= content.metadata() or {}
        opened = _entry(content, self.origin, self._wanted)
        for stored in opened.keys():  # noqa: SIM118 (not always a dict)
            if (name := wan_name(stored)) in self._places:
                raise ValueError(f"{name} is in {self.origin} twice: as {self.stored_name(name)} and as {stored}")
            shape = opened[stored].shape if isinstance(opened, Mapping) else opened.get_slice(stored).get_shape()
            self._places[name] = loader, stored
            self.shapes[name] = list(shape)

    def _check_markers(self) -> None:
        """Raise unless every layer is plain FP8.

        ComfyUI names formats in the header, or as JSON in a tensor of bytes.
        """
        header = self.metadata.get(HEADER_MARKER, "{}")
        layers = dict(parse_settings(header, f"{HEADER_MARKER} of {self.origin}").get("layers", {}))
        for name in self.shapes:
            if name.endswith(f".{LAYER_MARKER}"):
                text = self.read(name, any_dtype=True).cpu().numpy().tobytes()
                layers[name] = parse_settings(text, f"{name} in {self.origin}")
        for layer, settings in layers.items():
            settings = settings if isinstance(settings, Mapping) else {"format": settings}
            if settings.get("format") not in FP8_FORMATS:
                raise refusal(self.origin, f"quantised as {settings.get('format')} ({layer})")
            for name, value in settings.items():
                if value and name not in ("format", "full_precision_matrix_mult"):
                    raise refusal(self.origin, f"quantised with {name}={value!r} ({layer})")


def _live_config(source: Source) -> dict[str, Any]:
    """Return the config of a diffusers module, or of the first inside a wrapper, with lists as in a file."""
    for module in source.modules() if isinstance(source, nn.Module) else ():
        if isinstance(config := vars(module).get("_internal_dict"), Mapping):
            return {name: list(value) if isinstance(value, tuple) else value for name, value in config.items()}
    return {}


def parse_settings(text: str | bytes, origin: str) -> dict[str, Any]:
    """Parse a JSON object that is stored inside a file of weights."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{origin} must be a JSON object; got {type(settings).__name__}")
    return settings


def check_settings(
    file: object, entries: Mapping[str, Any], fixed: Mapping[str, tuple[Any, ...]], known: Collection[str]
) -> None:
    """Refuse a config's setting that has none of its `fixed` values, or that is on and is not `known`."""
    for name, value in entries.items():
        if name in fixed and value not in fixed[name]:
            raise ValueError(f"{file} sets {name}={value!r}, which cannot be applied: only {fixed[name][0]!r} can")
        if value and not (name in fixed or name in known or name in WITHOUT_EFFECT or name.startswith("_")):
            raise ValueError(f"{file} sets {name}={value!r}, which is unknown: remove it if it changes no result")


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is neither a file nor a folder")
    note_read(path)
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            raise refusal(path, "a GGUF file")
    check_no_pointer(path)
    if path.suffix.lower() == ".safetensors":
        return open_tensors(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole file from torch.save, and its name does not end in .safetensors")
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        if culprit and culprit[1].startswith("torchao."):
            raise refusal(path, "quantised by torchao") from None
        raise ValueError(
            f"{path} holds {culprit[1] if culprit else 'objects'}, and loading that could run code"
        ) from None
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is not a whole file from torch.save: {error}") from None
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} must hold a dict of tensors; got {type(content).__name__}")
    return content


def _entry(content: Any, origin: object, wanted: tuple[str, ...]) -> Any:
    """Return the state dict that `content` is or holds. An open safetensors file is returned as it is."""
    if not isinstance(content, Mapping):
        return content
    if held := [name for name, value in content.items() if isinstance(value, Mapping)]:
        fitting = [name for name in held if name in wanted]
        if len(fitting) > 1:
            raise ValueError(f"{origin} holds several generators, {' and '.join(fitting)}: choose one with entry")
        if not fitting:
            raise ValueError(f"{origin} has no entry {' or '.join(wanted)}; it has {', '.join(map(str, held))}")
        content = content[fitting[0]]
    if odd := [name for name, value in content.items() if not (isinstance(name, str) and isinstance(value, Tensor))]:
        raise ValueError(f"{origin} must hold only named tensors; {odd[0]} is {type(content[odd[0]]).__name__}")
    if any(type(tensor).__module__.startswith("torchao.") for tensor in content.values()):
        raise refusal(origin, "quantised by torchao")
    return content
