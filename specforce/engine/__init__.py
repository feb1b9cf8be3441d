"""The engine: a video's settings and history, and the passes on its KV cache. The layers above import these names."""

from .arguments import blank_request, check_batch_size, check_model, check_request, check_size
from .auxiliary import AuxiliaryNetwork, check_identity, model_identity, save_auxiliary
from .cache import KVCache, Norm, TextCache
from .conditioning import Conditioning
from .config import EngineConfig, EngineOptions, VideoOptions
from .context import ContextPolicy, View, frame_ages, part_bounds, reads
from .generator import Config, Generator, PassOps, Traits, traits_of
from .graphs import Graphs
from .history import Ring, Spans, Track
from .kernels import resolve_kernels
from .layout import Layout, no_graphs_reason, with_graphs
from .request import Prompts, Request, check_prompt, draw_noise
from .runner import Pass, Runner
from .schedule import FOUR_STEPS, TRAINING_STEPS, Schedule, Step
from .segments import (
    OPS,
    ActiveTokens,
    Segment,
    StepOutput,
    on_device,
    packed,
    split_rows,
    to_latents,
    to_tokens,
    token_positions,
)
from .video import ChunkDraft, Noise, Timestep, Video, read_back
from .window import LONGLIVE, MAX_FRAMES, Window
from .workspace import Workspace, cache_bytes, free_workspaces, lease
