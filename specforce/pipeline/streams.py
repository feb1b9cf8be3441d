"""An engine that takes text and gives frames."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..engine.history import Conditioning
from ..serving import Engine

if TYPE_CHECKING:
    from .pipeline import Pipeline, Prompt


class PipelineEngine(Engine):
    """From `Pipeline.engine`. Prompts may be text, and every chunk has its frames, from its stream's decoder state."""

    def __init__(self, pipe: "Pipeline", **options: Any) -> None:
        codec = pipe.codec
        super().__init__(pipe.model, **options)
        self._pipe = pipe
        self._codec = codec

    def add(
        self,
        prompt: "Prompt | Mapping[int, Prompt]",
        seed: int = 0,
        frames: int | None = None,
        *,
        conditioning: Conditioning | None = None,
    ) -> int:
        self._table.check_room()  # before the text encoder runs
        prompts = dict(prompt) if isinstance(prompt, Mapping) else {0: prompt}
        embeds = dict(zip(prompts, self._pipe.encode_each(list(prompts.values())), strict=True))
        return super().add(embeds, seed, frames, conditioning=conditioning)

    def switch(self, id: int, prompt: "Prompt") -> None:
        super().switch(id, self._pipe.encode_prompt(prompt))
