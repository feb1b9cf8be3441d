"""Compiles the launches that the engine and the ops really make, for a GPU that need not be there.

Run as `python dry_run.py JOB ARCH`, without TRITON_INTERPRET; prints JSON. Tensors are on the meta device, which has
no values, so anything that reads back to the host fails here too.
"""

import contextlib
import itertools
import json
import re
import sys
import types
from functools import partial

import sass
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import _allocation

from specforce import generate, ops, warm_up
from specforce.engine import graphs, layout, request
from specforce.engine.arguments import check_request
from specforce.engine.cache import TextCache
from specforce.engine.runner import Runner
from specforce.engine.video import Video
from specforce.engine.workspace import Workspace
from specforce.models.families import outline
from specforce.models.wan.network import WanConfig
from specforce.ops import backends, tuning
from specforce.ops.attention import cudnn, int8
from specforce.ops.attention.call import AttentionCall
from specforce.ops.attention.hopper import launcher
from specforce.ops.backends import IMPLEMENTATIONS
from specforce.ops.int8_cache import Int8Store
from specforce.sampling import rollout, warmup
from specforce.triton_kernels.attention.plan import FOR_INT8, HopperTiles
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree

COUNTED = ("HGMMA", "HMMA", "IMMA", "QMMA", "UTMALDG", "LDG.E.U16", "LDG.E.U8", "WARPGROUP.DEPBAR")
SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


class StandInDriver:
    """A Triton driver that compiles what a launch asks for, and keeps the result in place of running it."""

    def __init__(self, arch):
        self.arch, self.utils = arch, self
        self.label, self.variants, self.events = "", [], []
        self.launches = None  # a list gets each one's name, warps and cubin

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[device], "multiprocessor_count": 132}

    def load_binary(self, name, cubin, shared, device):
        wanted = self.label not in ("warm-up", "later") and (
            self.arch == 90 or (self.arch != 100 and name == "attention_kernel")
        )
        self.variants.append(
            {"label": self.label, "name": name, "shared": shared, **(disassemble(cubin) if wanted else {})}
        )
        return object(), cubin, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, *_):
            if self.launches is not None:
                self.launches.append((metadata.name, x * y * z * metadata.num_warps, cubin))
            if metadata.global_scratch_size:
                assert _allocation._allocator.get()(128, 128, 0) is not None

        return launch


def disassemble(cubin):
    """Registers, spills and counts of some instructions. Slow, so only for launches that a test looks into."""
    usage = sass.dump(cubin, "-res-usage")
    code = sass.dump(cubin, "-sass")
    counts = {word: code.count(word) for word in COUNTED}
    counts["loops"] = [loop._asdict() for loop in sass.measure(code)]
    return {**{key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK")}, **counts}


class RunLaunchers(TorchDispatchMode):
    """A dispatch mode that runs each operator's real implementation on meta tensors, in place of its fake."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        namespace, name = operator._schema.name.split("::")
        return (IMPLEMENTATIONS[name] if namespace == "specforce" else operator)(*args, **(kwargs or {}))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_model(**sizes):
    return outline(WanConfig(num_layers=2, **sizes), torch.bfloat16)


def start_video(batch=1, attention="auto", **sizes):
    model = meta_model(**sizes)
    asked = check_request(model, empty(batch, 1, 4096), backend="triton", attention=attention)
    return Video(Runner(model, Workspace(model, asked.layout)), asked.config)


def run_chunk(video, *totals):
    """A dense step, a step for each count of active rows, and the end of the chunk."""
    everything = video.all_tokens
    x = empty(video.batch, everything.total // video.batch, 64, dtype=torch.float32)
    video.step(x, 1000.0, everything)
    for total in totals:
        video.step(x, 937.5, video.first_rows(total))
    video.finish(empty(video.batch, 16, 3, 60, 104, dtype=torch.float32))


def engine(driver):
    """Every launch of the 1.3B model at 480x832, and of the ops that it does not use."""
    driver.label = "engine"
    video = start_video()
    for _ in range(2):
        run_chunk(video, 300, 7)

    driver.label = "ops"
    tokens, mask = empty(1, 4680, 64, dtype=torch.float32), video.all_tokens.mask
    latents = empty(1, 16, 3, 60, 104, dtype=torch.float32)
    ops.draft_update(tokens, tokens, empty(1, 300, 64), video.all_tokens.index[:, :300], 0.9, noise=tokens,
                     next_sigma=0.8, backend="triton")  # fmt: skip
    scores = ops.draft_scores(latents, latents[:, :, :1], radius=1, active=mask, backend="triton")
    ops.commit(scores, mask, 0.3, backend="triton")
    ops.commit_top_k(scores, mask, 1170, backend="triton")
    q, cache = empty(1, 4680, 12, 128), empty(1, 18720, 12, 128)
    ops.kv_write(q, q, cache, cache, video.all_tokens.index, backend="triton")
    cudnn.attend_copies(cudnn.padded_copies(q, 2), cache, cache, 0.1, 4680)

    ops.spec_verify(empty(8, 26, 256000), empty(8, 25, dtype=torch.int64), backend="triton")

    norm = torch.ops.specforce.residual_norm_fp8.default
    rows, table = empty(1, 4680, 1536), empty(1, 1536, dtype=torch.float32)
    norm(rows, rows, table, table, table, None, 1e-6, "triton")
    torch.ops.specforce.quantise_rows(rows, False, "triton")
    torch.ops.specforce.quantise_rows(empty(1, 4680, 8960), True, "triton")

    refresh_call()
    angles, places = empty(4680, 64, dtype=torch.float32), video.all_tokens.index[0]
    ops.rotate_keys(q, angles[None], angles[None], out=q, backend="triton")
    ops.merge_attention([q] * 3, [empty(1, 12, 4680, dtype=torch.float32)] * 3, backend="triton")

    heads, both = empty(1, 4680, 3, 16, 128).unbind(2), empty(1, 32, 39425, 128).transpose(1, 2)
    cameras, gain = empty(1, 4680, 2, 4, 4, dtype=torch.float32).unbind(2), empty(128)
    rotation = places[None], angles[None], angles[None]
    twice = ops.prope_kv_write(*heads, both, both, *rotation, *cameras, q_weight=gain, k_weight=gain, backend="triton")
    ops.project_heads(twice[:, :, 16:], cameras[0], backend="triton")

    picture, gains = empty(1, 4, 480, 832, 96), empty(96, dtype=torch.float32)
    ops.norm_silu(picture, gains, gains, picture, residual=picture, total=picture, backend="triton")
    ops.rms_norm(rows, table[0], backend="triton")
    int8_write(1, 4680, 12, 128, torch.bfloat16)
    ops.clamp_pixels(empty(1, 4, 480, 832, 3), gains[:3], empty(1, 4, 480, 832, 3, dtype=torch.uint8), backend="triton")

    driver.label = "masked"
    ops.masked_attention(q, cache, cache, mask.view(1, -1), empty(1, dtype=torch.int32), backend="triton")
    driver.label = "float32"
    ops.active_attention(q.float(), cache.float(), cache.float(), backend="triton")


def refresh_call():
    caches, angles = empty(29, 18720, 12, 128), empty(4680, 64, dtype=torch.float32)
    places, maps = empty(4680, dtype=torch.int32), (empty(4680, 129), empty(29, 3201, 256), empty(29, 256, 3072))
    tokens = empty(29, 4680, 3072), places, empty(4680, dtype=torch.bool), places, angles, angles
    ops.kv_refresh(caches, caches, *tokens, *maps, backend="triton")


def memory_bound(driver):
    """The small kernels at full size, each with the cycles that its instructions and its bytes would take."""

    def count(label, moved, call, working=1.0):
        """`working` is the share of the last launch's instructions that its warps execute."""
        driver.label, driver.launches = label, []
        call()
        _, warps, cubin = driver.launches[-1]
        mix = sass.instruction_mix(sass.dump(cubin, "-sass"))
        driver.events.append({"label": label, "warps": warps * working, "bytes": moved, "mix": mix})

    rows = empty(1, 4680, 8960)
    count("gelu", 3 * rows.numel(), lambda: ops.quantise_rows(rows, True, backend="triton"))
    narrow = empty(1, 4680, 1536)
    count("quantise", 3 * narrow.numel(), lambda: ops.quantise_rows(narrow, False, backend="triton"))

    # Two rows' program runs one half of the kernel, and a tile of values the other. Tiles without rows run a tenth.
    row_programs, tiles, tiles_with_rows = 4680 // 2, 147 * 24, 38 * 24
    working = (row_programs + tiles_with_rows + tiles / 10) / (row_programs + tiles) / 2
    count("int8 write", 10 * narrow.numel(), lambda: int8_write(1, 4680, 12, 128, torch.bfloat16), working)

    for T, H, W, C in ((4, 480, 832, 96), (4, 240, 416, 192), (2, 120, 208, 384)):
        frames, history, out = (empty(1, n, H, W, C, dtype=torch.float16) for n in (T, 2, T + 2))
        vector = empty(C, dtype=torch.float32)
        forms = {"history": history, "from_winograd": True, "to_winograd": True, "backend": "triton"}
        between = partial(ops.causal_norm_silu, out.unbind(1), vector, vector, out, **forms)
        count(f"winograd {C}", 2 * (out.nbytes + history.nbytes), between)
        alone = partial(ops.norm_silu, frames, vector, vector, frames, backend="triton")
        count(f"norm_silu {C}", 2 * frames.nbytes, alone)


def largest(driver):
    """The two kernels that need much shared memory."""
    ops.active_attention(empty(1, 4680, 12, 128), *empty(2, 1, 18720, 12, 128), backend="triton")
    refresh_call()


def corners(driver):
    """Other models, batches, dtypes and layouts, and the smallest inputs."""
    driver.label = "batch"
    run_chunk(start_video(batch=3), 1000)
    driver.label = "14B"
    run_chunk(start_video(dim=5120, ffn_dim=13824, num_heads=40))
    int8_write(1, 4680, 40, 128, torch.bfloat16)
    ops.quantise_rows(empty(1, 4680, 13824), True, backend="triton")
    for D, dtype in ((32, torch.bfloat16), (64, torch.float16)):
        driver.label = f"D={D}"
        q, cache = empty(2, 300, 3, D, dtype=dtype), empty(2, 4096, 3, D, dtype=dtype)
        ops.active_attention(q, cache, cache, softmax_scale=-1.0, backend="triton")
    driver.label = "pointers"
    transposed = empty(1, 12, 128, 4096).permute(0, 3, 1, 2)
    ops.active_attention(empty(1, 300, 12, 128), transposed, transposed, backend="triton")
    driver.label = "tiny"
    one = empty(1, 1, 1, 32)
    ops.active_attention(one, one, one, backend="triton")
    ops.masked_attention(one, one, one, empty(1, 1, dtype=torch.bool), backend="triton")
    ops.commit(empty(1, 1, 1, 1), empty(1, 1, 1, 1, dtype=torch.bool), 0.5, backend="triton")
    ops.draft_scores(empty(1, 1, 1, 2, 2), empty(1, 1, 1, 2, 2), backend="triton")
    ops.residual_norm(empty(1, 1, 1), None, None, empty(1), empty(1), backend="triton")
    ops.spec_verify(empty(1, 1, 1), empty(1, 0, dtype=torch.int32), backend="triton")


def extended(driver):
    """Grouped heads, a cache index and log-sum-exps at once, on the widest heads."""
    driver.label = "D=256"
    extended_call(300, 256)


def extended_corners(driver):
    for D in (8, 72, 128, 136):
        driver.label = f"D={D}"
        extended_call(300, D)
    driver.label = "few rows"
    extended_call(7, 256)
    driver.label = "float32"
    extended_call(300, 256, torch.float32)
    driver.label = "pointers"
    transposed = empty(1, 2, 200, 4096).permute(0, 3, 1, 2)
    ops.active_attention(empty(1, 300, 4, 200), transposed, transposed, backend="triton")
    driver.label = "parts"
    ops.merge_attention([empty(9, 4, 256)] * 32, [empty(4, 9, dtype=torch.float32)] * 32, backend="triton")


def extended_call(rows, D, dtype=torch.bfloat16):
    cache = empty(5, 4096, 4, D, dtype=dtype)
    lengths = empty(3, dtype=torch.int32)
    offsets = empty(4, dtype=torch.int32)
    q = empty(rows, 12, D, dtype=dtype)
    ops.varlen_attention(q, cache, cache, offsets, lengths, return_lse=True, cache_index=lengths, backend="triton")


def hopper(driver, key_ranges=None):
    """The launches whose loops are gated, at the shapes of the 1.3B model."""
    q, cache, lengths = empty(1, 4680, 12, 128), empty(1, 18720, 12, 128), empty(1, dtype=torch.int32)
    for driver.label in ("triton", "hopper"):
        ops.active_attention(q, cache, cache, lengths, key_ranges=key_ranges, backend=driver.label)
    driver.label = "int8"
    int8_layer(1, 4680, 12, 128, torch.bfloat16, key_ranges)


def ranged(driver):
    """Make the launches of `hopper`, with key ranges."""
    hopper(driver, empty(1, 12, 12, 2, dtype=torch.int32))


def int8_write(B, N, H, D, dtype):
    """Return an 8-bit cache, and the q of a write to it."""
    cache = Int8Store(1, (B, 18720, H, D), dtype, torch.device("meta"))
    angles = empty(1, N, D // 2, dtype=torch.float32)
    qkv, places = empty(1, N, 3, H, D, dtype=dtype).unbind(2), (empty(1, N, dtype=torch.int64), angles, angles)
    return cache, cache.store(0, qkv, places, (*empty(2, H * D, dtype=dtype), 1e-6), "triton")


def int8_layer(B, N, H, D, dtype, key_ranges=None):
    """A layer's write and attention on an 8-bit cache."""
    cache, q = int8_write(B, N, H, D, dtype)
    lengths = empty(B, dtype=torch.int32)
    cache.attention(0, q, lengths, lengths if B > 1 else None, None, "triton", key_ranges)


def plain_int8(driver):
    """Every form of the Triton kernel on an 8-bit cache, and each of its tiles."""
    driver.label = "int8"
    int8_layer(1, 4680, 12, 128, torch.bfloat16)
    int8_layer(1, 4680, 12, 128, torch.bfloat16, empty(1, 12, 12, 2, dtype=torch.int32))
    for shape in ((3, 999, 12, 128, torch.bfloat16), (1, 192, 3, 32, torch.float32), (1, 192, 3, 64, torch.float16)):
        int8_layer(*shape)
    for tiles in FOR_INT8[driver.arch][1:]:
        int8._own_tiles = lambda device, tiles=tiles: tiles
        int8_layer(1, 4680, 12, 128, torch.bfloat16)


def hopper_corners(driver):
    q, cache, lengths = empty(1, 4680, 12, 128), empty(1, 18720, 12, 128), empty(1, dtype=torch.int32)
    driver.label = "masked"
    ops.masked_attention(q, cache, cache, empty(1, 4680, dtype=torch.bool), lengths, backend="hopper")
    driver.label = "batch"
    run_chunk(start_video(batch=3, attention="hopper"), 1000)
    for D, dtype in ((32, torch.bfloat16), (64, torch.float16), (128, torch.float16)):
        driver.label = f"D={D}"
        few, keys = empty(2, 300, 3, D, dtype=dtype), empty(2, 4096, 3, D, dtype=dtype)
        ops.active_attention(few, keys, keys, last_key_bias=1.0, softmax_scale=-1.0, backend="hopper")
    for driver.label, shape in {
        "int8 batch": (3, 999, 12, 128, torch.bfloat16),
        "int8 D=32": (1, 192, 3, 32, torch.float32),
        "int8 D=64": (1, 192, 3, 64, torch.float16),
    }.items():
        int8_layer(*shape)
    driver.label = "tiles"
    launcher()(AttentionCall(q, cache, cache, 0.1, lengths), HopperTiles(stages=3, turns=False))


def skip_the_assembler():
    """Skip ptxas, for jobs that only count variants.

    These get their own keys in Triton's cache, so no GPU loads one.
    """
    CUDABackend.hash = lambda self: "not assembled"
    CUDABackend.make_cubin = lambda *_: b"not assembled"


def recompiles(driver):
    """The public op, at any count of rows and keys."""
    cache = empty(1, 18720, 12, 128)
    for driver.label, rows in (("warm-up", (1, 200)), ("later", range(201))):
        for N in rows:
            ops.commit_top_k(empty(1, 3, 30, 52), empty(1, 3, 30, 52, dtype=torch.bool), 23 * N % 97, backend="triton")
            for kv_len in (18720 - 61 * N, N, empty(1, dtype=torch.int32)):
                ops.active_attention(empty(1, N, 12, 128), cache, cache, kv_len, backend="triton")


def warm(driver, every_way=False):
    """`warm_up`, and then whole rollouts as an H100 would run them. The host's reads get made-up answers."""
    skip_the_assembler()
    counts = itertools.cycle([4680, 3000, 2049, 2048, 1100, 700, 129, 64, 1, 0])
    for module in [module for name, module in sys.modules.items() if name.startswith("specforce")]:
        if "read_back" in vars(module):
            module.read_back = lambda video, step, draft, *asked: [next(counts) for _ in asked]
    TextCache.collapse = lambda self, prompt, entries: prompt
    backends.has_kernels = lambda device: True
    tuning.describe_gpu = lambda device: ("stand-in", 132)
    layout.graph_problem = lambda layout: None
    request.draw_noise = lambda seeds, frames, step, shape, device: empty(len(seeds), 16, len(frames), *shape[1:])
    rollout.inference = warmup.inference = lambda model: contextlib.nullcontext()
    cudnn.cudnn_problem = lambda q, k, v: None
    plans, launch = set(), cudnn.launch

    def planning(q, k, *args):
        if (q.shape, q.stride(), k.shape) not in plans:
            plans.add((q.shape, q.stride(), k.shape))
            driver.events.append([driver.label, "plan"])
        return launch(q, k, *args)

    class Recorder:
        def __init__(self, device):
            pass

        def record(self, function):
            driver.events.append([driver.label, "capture"])
            return types.SimpleNamespace(replay=lambda: None)

    cudnn.launch, graphs.Recorder = planning, Recorder
    model, prompt = meta_model(), empty(1, 20, 4096)
    switching = dict.fromkeys((0, 6, 9, 12, 18), prompt)
    graph_settings = (True, False) if every_way else (True,)
    for use_graphs in graph_settings:
        driver.label = "warm-up"
        warm_up(model, graphs=use_graphs)
        driver.label = "later"
        for verifier in (TrainingFree(), FixedBudget(TrainingFree()), FixedDepths(2), None):
            merge_settings = (True, False) if every_way else (verifier is not None,)
            for merge in merge_settings:
                generate(model, prompt, frames=27, verifier=verifier, merge=merge, graphs=use_graphs)
        for keep_sink in (True, False):
            generate(model, switching, frames=27, keep_sink=keep_sink, graphs=use_graphs)
    recompiles(driver)


def warm_every_way(driver):
    warm(driver, every_way=True)


if __name__ == "__main__":
    stand_in = StandInDriver(int(sys.argv[2]))
    triton.runtime.driver.set_active(stand_in)
    allocator = object()
    triton.set_allocator(allocator)
    with torch.inference_mode(), RunLaunchers():
        globals()[sys.argv[1]](stand_in)
    assert _allocation._allocator.get() is allocator
    print(json.dumps({"triton": triton.__version__, "variants": stand_in.variants, "events": stand_in.events}))
