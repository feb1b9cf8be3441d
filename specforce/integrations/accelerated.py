"""specforce's copy of the caller's weights, which replaces their network's method. Their blocks move to host memory."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import FOUR_STEPS, Generator, Traits, Window, free_workspaces, resolve_kernels, to_tokens
from ..methods.recipe import Recipe
from ..models import load_model
from ..models.precision import with_precision
from ..pipeline.recipes import keywords_for_model
from ..sampling.generate import pop_method, with_defaults
from ..sampling.rollout import inference
from ..sampling.skipping import as_skipping
from ..sampling.speculative import SpeculativeForcing
from ..sampling.warmup import run_every_bucket, tune_for
from ..verifiers import SafePlan, TrainingFree
from .callers_video import Steps
from .callers_window import CallersWindow
from .server import Server
from .snapshot import Snapshot
from .their_cache import END, OURS
from .their_generator import GLOBAL, SERVED, attention_of, is_refill, network_of, own_method, rope_of
from .trial import ShortVideo, compare, run_trial, set_up_for

GLOBAL_KEYS = 32760  # the most keys that a window attends to if it does not slide


@dataclass(frozen=True)
class Settings:
    """The arguments of `accelerate`."""

    options: dict[str, Any]  # keywords of `generate`
    precision: str
    recipe: Recipe | None
    other_weights: bool
    skips_by_default: bool

    def resolve(self, model: Generator | None) -> tuple[SpeculativeForcing, dict[str, Any]]:
        """Return the method and the engine's keywords.

        Without `model`, only the settings that do not need it are checked.
        """
        defaults: dict[str, Any] = {"verifier": SafePlan(TrainingFree())} if self.skips_by_default else {}
        if self.recipe and model:
            defaults = keywords_for_model(self.recipe, model, None, self.other_weights)
            if defaults.pop("method", None) or not defaults.get("clean_pass", True):
                raise ValueError(f"{self.recipe.path} changes the sampling loop, and accelerate runs the caller's own")
        options = with_defaults(defaults, self.options)
        method = as_skipping(pop_method(options))
        if model:
            resolve_kernels(model, attention=options.get("attention", "auto"))
            if method.verifier:
                method.verifier.check_model(model)
        return method, options


class InPlaceOfTheirs:
    """A callable in the network's attribute `SERVED`.

    It keeps the original signature, by which Scope filters keywords.
    """

    generator: Any

    @property
    def network(self) -> Any:
        return network_of(self.generator)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(own_method(self.network, SERVED))

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs


class Accelerated(InPlaceOfTheirs):
    """Serves a generator from a copy of its weights, which is remade and rechecked whenever the original changes.

    pipeline:  the pipeline that was accelerated, if any. It only tells the window and the timesteps in advance
    """

    def __init__(self, generator: Any, pipeline: Any, settings: Settings) -> None:
        self.generator = generator
        self.pipeline = pipeline
        self.settings = settings
        self._server: Server | None = None
        self._snapshot: Snapshot | None = None
        self._made_for: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_server": None, "_snapshot": None}

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.named(args, kwargs)
        cache = (arguments.get("kv_cache") or [{}])[0]
        if self._server is None or is_refill(self.network) or not int(cache.get(END, 0)):
            return self.prepare()(**arguments)
        result = self._server(**arguments)
        # Checked after the call, so that the GPU has work during the milliseconds that it takes.
        if change := self._change():
            raise RuntimeError(
                f"{change} has changed in the middle of a video, and an accelerated generator follows changes only "
                f"between videos. To start a new one, set {END} to 0"
            )
        return result

    def prepare(self) -> Server:
        """Bring the server up to date, for a video that is about to start."""
        window, slides = self._window()
        made_for = self.settings.precision, window.relative, window.sink > 0, slides
        if self._server is None or made_for != self._made_for or self._change():
            self.give_back()
            try:
                self._server = self._checked_server(window, slides)
            except BaseException:
                self.give_back()
                raise
            self._snapshot = Snapshot(self.network)
            self._made_for = made_for
        self._server.expected = self.expected_steps()
        return self._server

    def change_settings(self, settings: Settings) -> None:
        """Apply other settings to the videos that start from now on. If they are refused, the present ones stay."""
        if self._server is not None:
            self._server.method, self._server.options = settings.resolve(self._server.model)
        self.settings = settings

    def give_back(self) -> None:
        """Free the copy, and move the caller's blocks back to their device."""
        if self._server is not None:
            self._server.end_loans()
            free_workspaces(self._server.model)
        self._server = None
        self._snapshot = None
        self.network.blocks.to(self.network.patch_embedding.weight.device)

    def expected_steps(self) -> Steps | None:
        timesteps = getattr(self.pipeline, "denoising_step_list", None)
        if timesteps is None:
            return None
        steps = [timestep for timestep in torch.as_tensor(timesteps).tolist() if timestep]
        return Steps(steps, getattr(getattr(self.pipeline, "args", None), "context_noise", 0)) if steps else None

    @torch.no_grad()
    def warm_up(self, batch: int, chunk: int | None, size: tuple[int, int]) -> None:
        """Make a short video of this shape, which compiles, tunes and captures all that later ones need."""
        server = self.prepare()
        window, _ = self._window()
        slides = window.size is not None
        window = replace(
            window, chunk=chunk or window.chunk, size=window.size or GLOBAL_KEYS * 4 // (size[0] * size[1])
        )
        tune_for(server.model, server.request(batch, size, window).layout)
        expected = server.expected or Steps(FOUR_STEPS.timesteps, is_guess=True)
        with set_up_for(self.network, window, size, slides):
            vars(self.network)[SERVED] = replace(server, expected=expected)
            short = ShortVideo(self.generator, window, size, batch, is_served=True)
            list(short.chunks([*expected.timesteps, expected.clean_timestep], slides))
        loan = short.kv_cache[0][OURS]
        if not server.method.has_fixed_passes:
            with inference(server.model):
                x = to_tokens(torch.zeros(short.shape, device=server.model.device).transpose(1, 2))
                run_every_bucket(loan.video, x, expected.timesteps[0])
        loan.end()

    def _change(self) -> str | None:
        return self._snapshot.change(self.network) if self._snapshot else None

    def _window(self) -> tuple[Window, bool]:
        """Return the window that the caller's calls will have, as far as it is known, and whether it may slide."""
        attention = attention_of(self.generator)
        sink = getattr(self.pipeline, "sink_size", None) or attention.sink  # LongLive 2.0 sets it for each video
        size = getattr(self.pipeline, "local_attn_size", GLOBAL)
        size = attention.size if size == GLOBAL else size
        chunk = getattr(self.pipeline, "num_frame_per_block", None) or getattr(self.network, "num_frame_per_block", 1)
        if self.pipeline is None:
            chunk = max(chunk, sink)
        model_options = getattr(getattr(self.pipeline, "args", None), "model_kwargs", None)
        relative = bool(getattr(model_options, "use_infinite_attention", False))
        if size == GLOBAL:
            return Window(chunk, sink, None), self.pipeline is None
        return Window(chunk, sink, size, relative), True

    @torch.no_grad()
    def _checked_server(self, window: Window, slides: bool) -> Server:
        """Copy the weights, check the copy against the original, and return its server.

        The original blocks leave the device before the copy arrives, so that it never holds both.
        """
        generator = self.generator
        network = self.network
        like = network.patch_embedding.weight
        rope_of(network)  # raises for a RoPE variant that is not implemented
        theirs = run_trial(generator, window, slides, None, network.blocks[0].self_attn.o)
        network.blocks.cpu()
        with network.register_state_dict_post_hook(_unfuse):
            model = load_model(network, None, like.device, like.dtype, num_heads=network.num_heads)
        model.config = replace(model.config, text_len=network.text_len, eps=network.eps)
        model.traits = Traits(history=CallersWindow)

        exact = Server(generator, model, window.relative, theirs.caches_prompt, options={"graphs": False})
        compare(generator, theirs, run_trial(generator, window, slides, exact, model.blocks[0].out))
        exact.end_loans()
        free_workspaces(model)
        with_precision(model, self.settings.precision)
        method, options = self.settings.resolve(model)
        return replace(exact, method=method, options=options)


def _unfuse(network: nn.Module, tensors: dict[str, Tensor], *others: object) -> None:
    """Split `to_qkv` into q, k and v in a state dict.

    Krea's server computes with it, and leaves the originals unused.
    """
    for name in [name for name in tensors if name.endswith((".to_qkv.weight", ".to_qkv.bias"))]:
        for part, tensor in zip("qkv", tensors.pop(name).chunk(3), strict=True):
            tensors[name.replace("to_qkv", part)] = tensor
