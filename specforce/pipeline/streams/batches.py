"""An engine's live streams: their ids, which of them share passes, and each one's batch entry in the KV cache."""

import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from torch import Tensor

from ...engine import Conditioning, Generator, Request, Track, Video
from ...ops.checks import check_int
from ...sampling.rollout import Chunk, Rollout, inference, next_chunks, start_video
from ...sampling.sampler import Method
from ...utils.codec_output import DecodedSoFar

NO_ENTRY = -1  # a stream's `batch_index` before its first chunk


class ReadAhead(Conditioning):
    """One stream's conditioning, which checks the shapes of its inputs and caches the frames last asked for."""

    def __init__(self, source: Conditioning, blank: Conditioning) -> None:
        self.size = source.size
        self._read = lru_cache(1)(source.inputs)
        self._blank = blank

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        inputs = self._read(first, end)
        for got, like in zip(inputs, self._blank.inputs(first, end), strict=True):
            if got.shape != like.shape:
                raise ValueError(f"conditioning must give a tensor {list(like.shape)}; got {list(got.shape)}")
        return inputs


@dataclass(eq=False)
class LiveStream(Rollout):
    """The rollout of one live stream."""

    decoded: DecodedSoFar = field(default_factory=DecodedSoFar)
    undelivered: Chunk | None = None  # a chunk made by a step that has not returned yet

    @property
    def track(self) -> Track:
        return self.tracks[0]


class Batches:
    """Runs streams in batches on one workspace. Only one thread may use it at a time.

    A batch lasts while its streams stay the same, so that its clean passes are merged. Before anything else
    touches the cache, the clean pass that still waits is run.
    """

    def __init__(self, model: Generator, request: Request, method: Method) -> None:
        self.method = method
        self._all_entries = start_video(model, request)
        self.runner = self._all_entries.runner
        self._batch: Video | None = None

    def groups(self, streams: Collection[LiveStream]) -> list[list[LiveStream]]:
        """Group the streams that can share passes.

        First chunks have no history, and often another schedule: they go last.
        """
        groups = defaultdict(list)
        for stream in streams:
            groups[stream.start if self.method.needs_one_position else min(stream.start, 1)].append(stream)
        return [groups[position] for position in sorted(groups, reverse=True)]

    def advance(self, group: Sequence[LiveStream], live: Collection[LiveStream]) -> None:
        """Make the next chunk of each stream of a group."""
        group = [stream for stream in group if self._is_ready(stream, live)]
        if not group:
            return
        group = sorted(group, key=lambda stream: stream.track.batch_index)
        tracks = [stream.track for stream in group]
        if self._batch is None or self._batch.tracks != tracks:
            self.settle(live)
            self._batch = Video(self.runner, self._all_entries.config, tracks, drops_failed=True)
        try:
            chunks = next_chunks(self._batch, group, self.method)
        except BaseException as error:
            self._abandon(error)
            raise
        for stream, chunk in zip(group, chunks, strict=True):
            stream.undelivered = chunk

    def _is_ready(self, stream: LiveStream, live: Collection[LiveStream]) -> bool:
        """Read the stream's conditioning before it shares a pass, so that a bad input fails only this stream."""
        track = stream.track
        try:
            if isinstance(track.conditioning, ReadAhead):
                frames = self.runner.layout.chunk_frames(track.start)
                track.conditioning.inputs(frames.start, frames.stop)
        except Exception as error:
            track.failure = error
            return False
        if track.batch_index == NO_ENTRY:
            self.admit(stream, live)
        return True

    def admit(self, stream: LiveStream, live: Collection[LiveStream]) -> None:
        """Give the stream a batch entry that no live stream has."""
        self.settle(live)
        taken = {other.track.batch_index for other in live}
        entry = next(entry for entry in range(self.runner.layout.batch) if entry not in taken)
        with inference(self.runner.model):
            self.runner.workspace.cache.begin_video(entry)
        stream.track.batch_index = entry

    def settle(self, live: Collection[LiveStream]) -> None:
        """End the current batch, and run its pending clean pass if any of its streams is still live."""
        if self._batch is not None and any(stream.track in self._batch.tracks for stream in live):
            try:
                with inference(self.runner.model):
                    self._batch.write_pending()
            except BaseException as error:
                self._abandon(error)
                raise
        self._batch = None

    def close(self) -> None:
        self._all_entries.close()

    def _abandon(self, error: BaseException) -> None:
        """Handle an error in a pass. An interrupted chunk is made again, unless its history's keys are half written."""
        assert self._batch is not None
        if not isinstance(error, Exception) and not self.runner.is_writing_history:
            self._batch.restart_chunk()
            return
        self.runner.is_writing_history = False
        for track in self._batch.tracks:
            track.failure = track.failure or RuntimeError(f"a pass was stopped by {error!r}")
        self._batch = None


class StreamTable:
    """An engine's streams by id. Any thread may use the table, and no call blocks for long."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.failures: dict[int, BaseException] = {}
        self.is_closed = False
        self._streams: dict[int, LiveStream] = {}
        self._next_id = 0
        self._lock = threading.RLock()  # reentrant, for signal handlers

    def live(self) -> dict[int, LiveStream]:
        with self._lock:
            return dict(self._streams)

    def find(self, id: int) -> LiveStream:
        with self._lock:
            self._check_known(id)
            if id not in self._streams:
                failure = self.failures.get(id)
                raise KeyError(f"stream {id} has ended" if failure is None else f"stream {id} was dropped: {failure}")
            return self._streams[id]

    def insert(self, stream: LiveStream) -> int:
        with self._lock:
            self.check_room()
            id = self._next_id
            self._next_id += 1
            self._streams[id] = stream
        return id

    def remove(self, id: int) -> None:
        with self._lock:
            self._check_known(id)
            self._streams.pop(id, None)

    def drop_failed(self) -> None:
        with self._lock:
            for id, stream in list(self._streams.items()):
                if stream.track.failure is not None:
                    self.failures[id] = stream.track.failure
                    del self._streams[id]

    def deliver(self) -> dict[int, Chunk]:
        """Return the finished chunks by id. A stream is removed with its last chunk."""
        chunks = {}
        with self._lock:
            for id, stream in list(self._streams.items()):
                if stream.undelivered is not None:
                    chunks[id] = stream.undelivered
                    stream.undelivered = None
                    if stream.is_finished:
                        del self._streams[id]
        return chunks

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._streams.clear()

    def check_room(self) -> None:
        self.check_open()
        if len(self._streams) >= self.capacity:
            raise RuntimeError(f"the engine is full: it has max_streams={self.capacity} live streams")

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("this engine is closed")

    def _check_known(self, id: int) -> None:
        if not 0 <= check_int("id", id) < self._next_id:
            raise KeyError(f"this engine has given no stream the id {id}")
