"""Videos as files: one, or a prompt file's, with a journal that resumes them and a spread over ranks."""

from .generating import write_videos
from .job import read_prompts

__all__ = ["read_prompts", "write_videos"]
