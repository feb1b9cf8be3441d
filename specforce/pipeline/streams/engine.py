"""`Engine`: streams that join and leave between chunks, and share passes."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor
from typing_extensions import Unpack

from ...engine import FOUR_STEPS, Conditioning, EngineOptions, Generator, Prompts, blank_request, check_request
from ...methods.recipe import Recipe
from ...ops.checks import check_int
from ...ops.linear import Fp8Linear
from ...sampling.generate import DEFAULTS, MethodOptions, pop_method, with_defaults
from ...sampling.rollout import Chunk, inference
from ...sampling.warmup import warm_up_mixes
from ...utils.checks import check_keywords
from ...utils.codec_output import ChunkDecoding
from ...utils.files import check_output, write_tensors
from ...utils.keywords import shows_keywords
from ...utils.signals import uninterrupted
from ..recipes import keywords_for_model
from .batches import NO_ENTRY, Batches, LiveStream, ReadAhead, StreamTable
from .stream_file import StreamFiles


class StreamOptions(MethodOptions, EngineOptions, total=False):
    size: Sequence[int] | None
    recipe: str | os.PathLike[str] | None
    other_weights: bool


class Engine(AbstractContextManager["Engine"]):
    """Serves up to `max_streams` live videos on one model. Each gives the result that it would give alone.

    max_frames:  the longest stream's length in latent frames. Needed only for a window without a size
    recipe:      from `specforce calibrate`, for these weights unless `other_weights`. Keywords override it

    The other arguments are those of `generate`, and hold for every stream. Any thread may call any method.
    `add`, `switch` and `remove` return at once; the others wait for a running step.
    """

    @shows_keywords(StreamOptions, DEFAULTS | {"other_weights": False}, without=["group"])
    def __init__(
        self, model: Generator, *, max_streams: int = 4, max_frames: int | None = None, **options: Unpack[StreamOptions]
    ) -> None:
        check_keywords("Engine", options, StreamOptions.__annotations__.keys() - {"group"})
        other_weights = options.pop("other_weights", False)
        if path := options.pop("recipe", None):
            recipe = Recipe.load(path)
            if recipe.precision == "fp8" and not any(isinstance(layer, Fp8Linear) for layer in model.modules()):
                raise ValueError(f'{path} sets precision="fp8": load the model with that')
            keywords = keywords_for_model(recipe, model, options.get("schedule", FOUR_STEPS), other_weights)
            options = cast(StreamOptions, with_defaults(keywords, options))
        method = pop_method(options)
        if getattr(options.get("window"), "size", 0) is None and max_frames is None:
            raise ValueError("a window without a size needs max_frames, to allocate the cache")
        self.model = model
        self.max_streams = check_int("max_streams", max_streams, 1)
        self.max_frames = max_frames
        self._all_entries = blank_request(model, self.max_streams, frames=max_frames, **options)  # type: ignore[misc]
        self.size = self._all_entries.layout.size
        if not (method.serves_streams and self._all_entries.layout.history.serves_streams):
            name = type(model if method.serves_streams else method).__name__
            raise ValueError(f"{name} cannot serve an Engine: it needs all videos at one position")
        method.check(model, replace(self._all_entries, frames=None))
        self._codec: Any = None  # set by `PipelineEngine`
        self._batches = Batches(model, self._all_entries, method)

        self._table = StreamTable(self.max_streams)
        self._cache_lock = threading.Lock()
        self._turnstile = threading.Lock()  # so that a thread that steps in a loop cannot starve the others

    @property
    def streams(self) -> list[int]:
        """The ids of the live streams."""
        return list(self._table.live())

    @property
    def failures(self) -> dict[int, BaseException]:
        """Why each dropped stream failed, by id. An entry stays until the caller pops it."""
        return self._table.failures

    def add(
        self,
        prompt_embeds: Prompts,
        seed: int = 0,
        frames: int | None = None,
        *,
        conditioning: Conditioning | None = None,
    ) -> int:
        """Add a stream, which joins at the next step, and return its id.

        `frames` counts latent frames. Without it, the stream runs until it is removed.
        """
        self._table.check_room()
        return self._table.insert(self._new_stream(prompt_embeds, seed, frames, conditioning))

    def step(self) -> dict[int, Chunk]:
        """Generate the next chunk of every stream, and return them by id.

        A stream ends with its last chunk, or on failure.
        """
        with uninterrupted(), self._using_cache():
            streams = self._table.live().values()
            try:
                for group in self._batches.groups([stream for stream in streams if stream.undelivered is None]):
                    self._batches.advance(group, streams)
                if self._codec is not None:
                    for stream in streams:
                        self._decode(stream)
            finally:
                self._table.drop_failed()
        return self._table.deliver()

    def switch(self, id: int, prompt_embeds: Tensor) -> None:
        """Switch a stream to another prompt, from the next chunk that it starts."""
        self._table.find(id).request.switch(self.model, prompt_embeds)

    def remove(self, id: int) -> None:
        """End a stream, unless it has ended already. No step returns a chunk of it afterwards."""
        self._table.remove(id)

    def save(self, id: int, path: str | os.PathLike[str]) -> None:
        """Write the stream to a safetensors file, as it stands before its next chunk. It stays live until removed."""
        path = Path(path).expanduser()
        check_output(path)
        with uninterrupted(), self._using_cache(), inference(self.model):
            files = self._files()
            stream = self._table.find(id)
            try:
                self._batches.settle(self._table.live().values())
            finally:
                self._table.drop_failed()
            if self._codec is not None:
                self._decode(stream)
            snapshot = files.snapshot(stream)
        write_tensors(path, *snapshot)

    def load(
        self, path: str | os.PathLike[str], *, conditioning: Conditioning | None = None, other_settings: bool = False
    ) -> int:
        """Load a saved stream, which continues at the next step, and return its id.

        conditioning:    a world model's stream needs its conditioning again
        other_settings:  continue even if the stream was saved under another verifier, schedule or type of device
        """
        self._table.check_room()
        files = self._files()
        saved = files.read(Path(path).expanduser(), other_settings)
        stream = self._new_stream(saved.prompts, saved.seed, saved.frames, conditioning)
        with uninterrupted(), self._using_cache(), inference(self.model):
            id = self._table.insert(stream)
            try:
                if saved.start:
                    self._batches.admit(stream, self._table.live().values())
                    files.runner = self._batches.runner
                    files.restore(saved, stream)
            except BaseException:
                self.remove(id)
                self._table.drop_failed()
                raise
        return id

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs for every mix of streams. Call it before the first step."""
        with self._using_cache():
            if any(stream.track.batch_index != NO_ENTRY for stream in self._table.live().values()):
                raise RuntimeError("warm_up would overwrite the running streams' cache: call it before the first step")
            self._batches.settle(())
            warm_up_mixes(self._batches.runner, self._all_entries, self._batches.method)

    def close(self) -> None:
        """End every stream, and give the cache back to the model's pool."""
        with self._turnstile, self._cache_lock:
            if not self._table.is_closed:
                self._table.close()
                self._batches.close()
                del self._batches

    def __exit__(self, *error: object) -> None:
        self.close()

    def _new_stream(
        self, prompts: Prompts, seed: int, frames: int | None, conditioning: Conditioning | None
    ) -> LiveStream:
        shared = vars(self._all_entries.config) | {"size": self.size, "graphs": False}
        own: Any = {"frames": frames, "seed": check_int("seed", seed), "conditioning": conditioning}
        request = check_request(self.model, prompts, self.max_frames, **shared | own)
        if request.layout.batch != 1:
            raise ValueError(f"a stream is one video; got a batch of {request.layout.batch}. Add each by itself")
        if self.max_frames is not None and (request.frames or 0) > self.max_frames:
            raise ValueError(f"frames must be at most the engine's max_frames, {self.max_frames}; got {request.frames}")
        if conditioning is not None and self._all_entries.conditioning is not None:
            conditioning = ReadAhead(conditioning, self._all_entries.conditioning)
        return LiveStream(request, [request.layout.history.new_track(NO_ENTRY, request.layout, conditioning)])

    def _files(self) -> StreamFiles:
        self._table.check_open()
        return StreamFiles(self._batches.runner, self._all_entries, self._batches.method, self._codec)

    @contextmanager
    def _using_cache(self) -> Iterator[None]:
        with self._turnstile:
            self._cache_lock.acquire()
        try:
            self._table.check_open()
            if self._batches.runner.has_old_weights():
                self._take_new_weights()
            yield
        finally:
            self._cache_lock.release()

    def _take_new_weights(self) -> None:
        """Rebuild the cache for the model's new weights.

        Started streams are dropped, as the old weights made their keys.
        """
        for stream in self._table.live().values():
            if stream.track.batch_index != NO_ENTRY:
                stream.track.failure = RuntimeError("the model's weights changed while this stream was live")
        self._table.drop_failed()
        self._batches.close()
        self._batches = Batches(self.model, self._all_entries, self._batches.method)

    def _decode(self, stream: LiveStream) -> None:
        chunk = stream.undelivered
        if stream.track.failure is not None or chunk is None or chunk.frames is not None:
            return
        try:
            decoding = ChunkDecoding(stream.decoded, self._codec, chunk.latents)
            stream.undelivered = replace(chunk, frames=decoding.frames())
            stream.decoded = decoding.progress()
        except Exception as error:  # each stream is decoded alone, so the others go on
            stream.track.failure = error
