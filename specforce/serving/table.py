"""An engine's live streams by id. Any thread may use it, and none waits long."""

import threading

from ..ops.checks import check_int
from ..rollout import Chunk
from .batches import LiveStream


class StreamTable:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.failures: dict[int, BaseException] = {}
        self.is_closed = False
        self._streams: dict[int, LiveStream] = {}
        self._next_id = 0
        self._lock = threading.RLock()  # a signal's handler may come back in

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
        """The chunks that have been made. A stream leaves with its last."""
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
