"""A video in progress: its settings, its history, and the passes on its cache. These names are for the layers above."""

from .attention import resolve_kernels
from .auxiliary import AuxiliaryNetwork, check_identity, model_identity, save_auxiliary
from .cache import KVCache, Norm, TextCache
from .config import FOUR_STEPS, LONGLIVE, MAX_FRAMES, EngineConfig, EngineOptions, Schedule, Step, VideoOptions, Window
from .context import ContextPolicy, View, frame_ages, part_bounds, reads
from .generator import Config, Generator, PassOps, Traits, traits_of
from .history import Conditioning, Ring, Spans, Track
from .layout import Layout, no_graphs_reason, with_graphs
from .request import (
    Prompts,
    Request,
    blank_request,
    check_batch_size,
    check_model,
    check_request,
    check_size,
    draw_noise,
)
from .runner import Pass, Runner
from .segments import OPS, ActiveTokens, Segment, StepOutput, packed, split_rows, to_latents, to_tokens, token_positions
from .video import ChunkDraft, Noise, Video, read_back
from .workspace import Graphs, Workspace, cache_bytes, free_workspaces, lease
