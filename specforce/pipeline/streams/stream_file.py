"""A suspended stream as one safetensors file. `docs/streams.md` lists its entries."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import MAX_FRAMES, Request, Runner
from ...sampling.rollout import Chunk
from ...sampling.sampler import Method
from ...utils.codec_output import DecodedSoFar
from ...utils.description import Description, describe, differences, weights_digest
from ...utils.files import check_format, check_tensors, open_tensors
from .batches import LiveStream

FORMAT = "specforce-stream"
VERSION = 2
PROMPT = "prompt."  # followed by the frame at which the prompt takes effect; 0 for the current one
CACHE = "cache."
CHUNK = "chunk."
DECODER = "decoder."
SEQUENCES = {"list": list, "tuple": tuple}
DIFFERENCE = "{} is {} there and {} here"


class SavedStream(NamedTuple):
    """The checked content of a stream file."""

    prompts: dict[int, Tensor]
    seed: int
    frames: int | None
    start: int
    sink_start: int
    tensors: dict[str, Tensor]  # the history and the cache
    decoded: DecodedSoFar
    undelivered: dict[str, Tensor]  # the tensors of a chunk that an interrupted step did not return


class StreamFiles:
    """Saves and restores the streams of one engine."""

    def __init__(self, runner: Runner, request: Request, method: Method, codec: Any) -> None:
        self.runner = runner
        self.layout = layout = runner.layout
        self.model = model = runner.model
        self.codec = codec
        self.max_frames = request.frames
        self.identity: Description = {  # a stream cannot continue where any of these differs
            "the size": str(tuple(2 * side for side in layout.grid)),
            "the window": repr(layout.window),
            **describe("the model's config", model.config),
            "the model's dtype": str(model.dtype),
            "the digest of the model's weights": weights_digest(model),
            "the cache": f"{layout.kernels.attention.cache}, for {layout.kernels.cache_dtype}",
        }
        # A stream can continue under other settings than these, with `other_settings=True`.
        settings = {"schedule": request.config.schedule, "method": method, "keep_sink": request.config.keep_sink}
        settings |= {} if request.config.clean_pass else {"clean_pass": False}
        settings |= {"context": repr(request.config.context)} if request.config.context else {}
        described = describe("", {**settings, "the noise's device": model.device.type})
        self.settings = {name: value for name, value in described.items() if isinstance(value, str)}

    def snapshot(self, stream: LiveStream) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return a CPU copy of the stream's tensors, and the file's metadata. No clean pass may be pending."""
        track = stream.track
        tensors = {"position": torch.tensor([track.start, track.sink_start], device="cpu")}
        for name in ("latents", "depths", "frames"):
            if (x := getattr(stream.undelivered, name, None)) is not None:
                tensors[CHUNK + name] = x
        for frame, prompt in _prompts(stream).items():
            tensors[f"{PROMPT}{frame}"] = F.pad(prompt, (0, 0, 0, self.model.config.text_len - prompt.shape[1]))
        metadata = {
            "format": FORMAT,
            "version": VERSION,
            "identity": json.dumps(self.identity),
            "settings": json.dumps(self.settings),
            "seed": stream.request.seeds[0],
            "frames": json.dumps(stream.request.frames),
        }
        if track.is_sink_saved:  # the file gets the sink as it was written; the next chunk rotates it again
            self.runner.workspace.cache.restore_sink(track.batch_index)
            track.is_sink_saved = False
        if track.start:
            tensors["history"] = torch.cat(list(track.history), 2)
            tensors |= self._cache_views(track.batch_index, track.start)
        if track.start and self.codec is not None:
            metadata["decoder"] = json.dumps(self._decoder_entry(stream.decoded, tensors))
        return {name: x.to("cpu", copy=True) for name, x in tensors.items()}, metadata

    def read(self, path: Path, other_settings: bool) -> SavedStream:
        file = open_tensors(path)
        metadata = file.metadata()
        check_format(path, metadata, FORMAT, VERSION)
        try:
            identity = dict(json.loads(metadata["identity"]))
            settings = dict(json.loads(metadata["settings"]))
            seed = int(metadata["seed"])
            frames = json.loads(metadata["frames"])
            decoder = dict(json.loads(metadata.get("decoder", "{}")))
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            prompt_frames = [int(name.removeprefix(PROMPT)) for name in shapes if name.startswith(PROMPT)]
        except (KeyError, ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} has damaged metadata: {error!r}") from None
        if found := differences(identity, self.identity, DIFFERENCE):
            raise ValueError(f"{path} is a stream of another model or shape: {found}")

        start, sink_start = self._position(path, file, shapes, frames)
        tensors = self._window(path, file, shapes, start)
        prompts = {frame: file.get_tensor(f"{PROMPT}{frame}").to(self.model.device) for frame in prompt_frames}
        decoded = self._decoded(path, file, decoder, start) if start and self.codec is not None else DecodedSoFar()
        if not other_settings and (found := differences(settings, self.settings, DIFFERENCE)):
            raise ValueError(f"{path} was saved under other settings ({found}); to go on, pass other_settings=True")
        waiting = {name.removeprefix(CHUNK): file.get_tensor(name) for name in shapes if name.startswith(CHUNK)}
        return SavedStream(prompts, seed, frames, start, sink_start, tensors, decoded, waiting)

    def restore(self, saved: SavedStream, stream: LiveStream) -> None:
        """Restore a saved stream into a new one that already has a batch entry."""
        track = stream.track
        track.start = saved.start
        track.sink_start = saved.sink_start
        track.history.extend(saved.tensors["history"].to(self.model.device, copy=True).split(1, 2))
        for name, view in self._cache_views(track.batch_index, track.start).items():
            view.copy_(saved.tensors[name])
        stream.prompt = stream.request.prompts[0]
        stream.decoded = saved.decoded
        if saved.undelivered:
            latents, depths = (saved.undelivered[name].to(self.model.device) for name in ("latents", "depths"))
            start = saved.start - latents.shape[2]
            stream.undelivered = Chunk(latents, depths, start, frames=saved.undelivered.get("frames"))
        self.runner.write_prompt(stream.prompt, [track.batch_index])

    def _cache_views(self, batch_index: int, start: int) -> dict[str, Tensor]:
        views = self.runner.workspace.cache.state(batch_index, self.layout.live_slots(start))
        return {CACHE + name: view for name, view in views.items()}

    def _position(self, path: Path, file: Any, shapes: dict[str, list[int]], frames: object) -> tuple[int, int]:
        if shapes.get("position") != [2] or (position := file.get_tensor("position")).dtype != torch.int64:
            raise ValueError(f"{path} is damaged: it needs a position of two integers")
        start, sink_start = position.tolist()
        window = self.layout.window
        end = frames + (CHUNK + "latents" in shapes) if isinstance(frames, int) else MAX_FRAMES
        if not (0 <= start < end and start % window.chunk == 0 and 0 <= sink_start <= start - window.live(start)):
            raise ValueError(f"{path} is damaged: no stream is at frame {start} with its sink at frame {sink_start}")
        if self.max_frames is not None and start >= self.max_frames + (CHUNK + "latents" in shapes):
            raise ValueError(f"{path} is at frame {start}, and this engine's max_frames is {self.max_frames}")
        return start, sink_start

    def _window(self, path: Path, file: Any, shapes: dict[str, list[int]], start: int) -> dict[str, Tensor]:
        """Read and check the history's latents and the KV cache."""
        wanted = {}
        if start:
            history_shape = 1, self.model.config.out_dim, self.layout.window.live(start), *self.layout.size
            wanted = {"history": torch.empty(history_shape, dtype=torch.float32, device="meta")}
            wanted |= self._cache_views(0, start)
        others = PROMPT, DECODER, CHUNK, "position"
        tensors = {name: file.get_tensor(name) for name in shapes if not name.startswith(others)}
        scale = CACHE + "key_scale"
        if len(shapes.get(scale, ())) == 2:  # version 1 has a scale per head, not per channel
            tensors[scale] = tensors[scale][..., None].expand(-1, -1, self.model.config.head_dim)
        check_tensors(path, *({name: list(x.shape) for name, x in each.items()} for each in (tensors, wanted)))
        for name, x in tensors.items():
            if x.dtype != wanted[name].dtype:
                raise ValueError(f"{path} is damaged: {name} must be {wanted[name].dtype}; got {x.dtype}")
        return tensors

    def _codec_name(self) -> str:
        return getattr(self.codec, "state_name", type(self.codec).__name__)

    def _codec_fingerprint(self) -> str | None:
        fingerprint = getattr(self.codec, "fingerprint", None)
        return fingerprint if isinstance(fingerprint, str) else None

    def _decoder_entry(self, decoded: DecodedSoFar, tensors: dict[str, Tensor]) -> dict[str, Any]:
        state = flatten_state(decoded.state, tensors)
        codec = {"codec": self._codec_name(), "fingerprint": self._codec_fingerprint()}
        return codec | {"stride": decoded.stride, "size": decoded.size, "state": state}

    def _decoded(self, path: Path, file: Any, entry: dict[str, Any], start: int) -> DecodedSoFar:
        codec = self._codec_name()
        if entry.get("codec") != codec:
            had = entry.get("codec", "no decoder")
            raise ValueError(f"{path} lacks the state of this pipeline's decoder, {codec}: its engine had {had}")
        if entry.get("fingerprint") not in (None, self._codec_fingerprint()):  # earlier releases stored none
            raise ValueError(f"{path} was saved under a decoder with other weights than this pipeline's {codec}")
        device = getattr(self.codec, "device", self.model.device)
        try:
            state = unflatten_state(entry["state"], file, device)
            return DecodedSoFar(state, start, entry["stride"], tuple(entry["size"]))
        except (KeyError, ValueError, TypeError) as error:
            raise ValueError(f"{path} has a damaged decoder state: {error!r}") from None


def _prompts(stream: LiveStream) -> dict[int, Tensor]:
    """Return the current prompt and the later ones, by the frame at which each takes effect."""
    request = stream.request
    prompts = {frame: prompt for frame, prompt in request.prompts.items() if frame >= stream.start}
    if stream.prompt is not None:
        prompts[0] = stream.prompt
    if request.switches:
        prompts[stream.start] = request.switches[-1]
    return prompts


def flatten_state(state: Any, tensors: dict[str, Tensor], name: str = DECODER + "state") -> dict[str, Any]:
    """Return a codec's state as JSON, so that storing it needs no pickle. Its tensors are added to `tensors`."""
    if isinstance(state, Tensor):
        tensors[name] = state
        return {"tensor": name}
    if state is None or isinstance(state, str | int | float):
        return {"value": state}
    if type(state) in SEQUENCES.values():
        return {type(state).__name__: [flatten_state(part, tensors, f"{name}.{i}") for i, part in enumerate(state)]}
    if type(state) is dict:
        return {"dict": flatten_state(list(state.items()), tensors, name)}
    kinds = "tensors, numbers, text and None, in lists, tuples and dicts"
    raise TypeError(f"to be saved, a decoder's state must be {kinds}; got a {type(state).__name__}")


def unflatten_state(outline: dict[str, Any], file: Any, device: torch.device) -> Any:
    """Rebuild a codec's state from the result of `flatten_state`, with tensors from an open safetensors file."""
    ((kind, content),) = dict(outline).items()
    if kind == "tensor":
        if content not in file.keys():  # noqa: SIM118
            raise KeyError(content)
        return file.get_tensor(content).to(device, copy=True)
    if kind == "value":
        return content
    if kind == "dict":
        return dict(unflatten_state(content, file, device))
    return SEQUENCES[kind](unflatten_state(part, file, device) for part in content)
