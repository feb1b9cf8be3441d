"""Generating videos into files, with a journal to resume from and a way to divide the work among ranks."""

from .generating import write_videos
from .job import read_prompts

__all__ = ["read_prompts", "write_videos"]
