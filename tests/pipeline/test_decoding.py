"""From chunks to frames and files: the choice of decoder, what a codec may return, and what runs beside what."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import DEVICE, status

from specforce import Chunk, Pipeline
from specforce.jobs import rendering
from specforce.methods import SDVG
from specforce.models.wan.vae_weights import decoder_dtype
from specforce.pipeline import TinyDecoder, decoding, pipeline, writing
from specforce.pipeline import writing as background
from specforce.pipeline.media import read_video
from specforce.utils.codec_output import to_frames

SMALL = {"size": (2, 2), "verifier": None}
GENERATE = "generate --model longlive --size 16x16 --frames 21 --mean-steps 2"


def load(name="longlive", **options):
    return Pipeline.from_pretrained(name, device=DEVICE, dtype=torch.float32, **options)


def tiny_file(hub):
    return next(hub.glob("*Autoencoders/snapshots/*/taew2_1.safetensors"))


def forbid(monkeypatch, name):
    monkeypatch.setattr(pipeline, name, lambda *args, **kwargs: pytest.fail(f"{name} was called"))


def test_the_tiny_decoder_needs_the_vae_only_to_encode(hub, monkeypatch):
    pipe = load(decoder="Tiny")
    with monkeypatch.context() as patch:
        patch.setattr(pipe.family, "codec", lambda parts: pytest.fail("the VAE was loaded"))
        result = pipe("a", frames=6, **SMALL)
    whole = TinyDecoder.load(tiny_file(hub), DEVICE).decode(result.latents, None)[0]
    assert (result.frames.int() - to_frames(whole).cpu()).abs().max() <= 1

    continued = [each("b", video=result.frames[0, :9], frames=6, **SMALL) for each in (pipe, load())]
    assert torch.equal(continued[0].latents, continued[1].latents)
    assert not torch.equal(continued[0].frames, continued[1].frames)


def test_a_world_model_runs_with_the_tiny_decoder(hub):
    Image.new("RGB", (16, 16), "teal").save("scene.png")
    assert status("generate a --model lingbot-world --image scene.png --size 16x16 --frames 29 --decoder tiny") == 0
    assert len(read_video("specforce.mp4", (16, 16))) == 29


def test_a_decoder_is_float16_on_a_gpu_unless_float32_is_asked_for():
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    assert [decoder_dtype(torch.device("cuda"), dtype) for dtype in dtypes] == [torch.float16] * 2 + [torch.float32]
    assert decoder_dtype(torch.device("cpu"), torch.bfloat16) == torch.float32


def test_a_bad_decoder_is_refused_before_the_generator_is_fetched(hub, monkeypatch):
    forbid(monkeypatch, "preset_weights")
    Path("empty.pth").touch()
    for name, decoder, message in (
        ("longlive", "small", "wan, tiny or"),
        ("longlive", None, "got NoneType"),
        ("longlive", "empty.pth", "not a whole file"),
        ("demo", "tiny", "for Wan's latents"),
    ):
        with pytest.raises((ValueError, OSError, TypeError), match=message):
            load(name, decoder=decoder)


def test_the_output_may_not_be_the_decoder(hub, capsys):
    shutil.copy(tiny_file(hub), "tae.safetensors")
    assert status(f"{GENERATE} a --decoder tae.safetensors -o ./tae.safetensors") == 2
    assert "overwrite an input" in capsys.readouterr().err


def test_a_journal_knows_its_decoder_and_one_without_means_wan(hub, capsys):
    Path("prompts.txt").write_text("a\n")
    command = f"{GENERATE} --prompts prompts.txt --format safetensors -o"
    assert status(command, "wan") == 0
    header = Path("wan/.journal/settings.json")
    stored = json.loads(header.read_text())
    assert stored["settings"].pop("decoder") == "wan"
    header.write_text(json.dumps(stored))
    assert status(command, "wan") == 0
    assert status(command, "wan", "--decoder=tiny") == 2
    assert "decoder was wan and is now taew2_1" in capsys.readouterr().err

    assert status(command, "tiny", "--decoder=tiny") == 0
    assert status(command, "tiny", "--decoder", tiny_file(hub)) == 0
    assert status(command, "tiny", "--decoder", shutil.copy(tiny_file(hub), "lighttaew2_1.safetensors")) == 2
    assert status(command, "tiny") == 2


@pytest.mark.parametrize(
    ("arguments", "decoding_seconds", "notices"),
    [("", 1e6, 1), ("", -1e6, 0), ("--decoder tiny", 1e6, 0), ("--model demo --frames 6", 1e6, 0)],
)
def test_slow_decoding_is_told_once(hub, capsys, monkeypatch, arguments, decoding_seconds, notices):
    times = itertools.count(decoding_seconds)  # Python would drop a second notice of the same words anyway
    monkeypatch.setattr(rendering, "DecodingTime", lambda: decoding.DecodingTime(next(times)))
    Path("prompts.txt").write_text("red\nwhite\n")
    assert status(f"{GENERATE} --frames 9 --prompts prompts.txt {arguments}") == 0
    assert capsys.readouterr().err.count("--decoder tiny") == notices


def test_a_real_model_on_the_cpu_beside_a_gpu_gets_a_notice(hub, monkeypatch, recwarn):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    Pipeline.from_pretrained("demo")
    assert not recwarn
    with pytest.warns(UserWarning, match="longlive is loading on the CPU"):
        Pipeline.from_pretrained("longlive")


class Own:
    """Wan's count of frames from the latents' first channels, after `change(pixels, is_first)`."""

    def __init__(self, change, stride=4):
        self.change = change
        self.stride = stride

    def decode(self, latents, state):
        pixels = latents[:, :3].tanh().repeat_interleave(self.stride, 2)
        return self.change(pixels if state else pixels[:, :, self.stride - 1 :], not state), "begun"


def run(codec, chunk=3):
    latents = torch.randn(1, 16, chunk, 2, 2, device=DEVICE)
    chunks = (Chunk(latents, latents, start) for start in range(0, 3 * chunk, chunk))
    return [chunk.frames for chunk in decoding.decoded(chunks, codec, torch.device(DEVICE))]


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("stride", [1, 4, 8])
def test_a_codec_may_be_a_preview_an_upscaler_or_an_interpolator(chunk, stride):
    frames = run(Own(lambda x, _: F.interpolate(x, scale_factor=(1, 5, 3)).double().cpu(), stride), chunk)
    assert torch.cat(frames, 1).shape == (1, stride * (3 * chunk - 1) + 1, 10, 6, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, _: x[0], r"float pixels \[1, 3, T, H, W\]; got torch.float32 \[3, 9, 2, 2\]"),
        (lambda x, _: x.transpose(1, 2), r"got torch.float32 \[1, 9, 3, 2, 2\]"),
        (lambda x, _: x.byte(), "got torch.uint8"),
        (lambda x, _: x.cpu().numpy(), "got ndarray"),
        (lambda x, first: x if first else x[..., :1], r"height and width, \(2, 2\); got \(2, 1\)"),
        (lambda x, _: torch.cat([x, x], 2)[:, :, :12], "12 frames for 3 latent frames.* 9 here"),
        (lambda x, _: x[:, :, :9], "9 frames for 3 latent frames; expected 12"),
        (lambda x, _: x[:, :, :0], "0 frames"),
        (lambda x, first: x if first else x / 0, "finite pixels; got NaN or infinity from finite latents"),
    ],
)
def test_what_a_codec_gets_wrong_is_named(change, message):
    with pytest.raises((ValueError, FloatingPointError), match=f"Own.decode .*{message}"):
        run(Own(change))


def test_a_codec_must_return_its_state():
    with pytest.raises(ValueError, match=r"must return \(pixels, state\)"):
        run(SimpleNamespace(decode=lambda latents, state: latents[:, :3]))


def test_a_reward_never_sees_broken_frames():
    pipe = load("demo")
    pipe.codec = Own(lambda x, first: x if first else x * torch.nan, stride=1)
    method = SDVG(pipe.model, lambda frames, prompt: pytest.fail("the reward was called"), 0.5)
    with pytest.raises(FloatingPointError, match=r"Own\.decode"):
        pipe("red", frames=6, size=(2, 2), method=method)


@pytest.fixture
def events(monkeypatch):
    """Without a GPU, CUDA's events are stand-ins, between which a chunk takes 250 ms."""
    event = SimpleNamespace(synchronize=list, elapsed_time=lambda end: 250)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda x: x))


@pytest.mark.parametrize(
    "live, fails, order",
    [
        (False, False, "make 0, show 0, make 1, make 2, show 1, make 3, show 2, show 3"),
        (False, True, "make 0, show 0, make 1, make 2, show 1, make 3, show 2, show 3"),
        (True, False, "make 0, show 0, make 1, show 1, make 2, show 2, make 3, show 3"),
    ],
)
def test_a_gpu_runs_a_chunk_ahead_unless_the_stream_is_live_and_loses_none(events, live, fails, order):
    log = []
    latents = torch.randn(4, 1, 3, 1, 2, 2, device=DEVICE)

    def chunks():
        for start in range(4):
            log.append(f"make {start}")
            yield Chunk(latents[start], latents[start], start)
        if fails:
            raise FloatingPointError

    codec = SimpleNamespace(decode=lambda latents, state: (latents.tanh() / (state or 1), (state or 1) + 1))
    spent = decoding.DecodingTime()
    with pytest.raises(FloatingPointError) if fails else nullcontext():
        for chunk in decoding.decoded(chunks(), codec, torch.device("cuda"), spent, live):
            log.append(f"show {chunk.start}")
            assert torch.equal(chunk.frames, to_frames(latents[chunk.start].tanh() / (chunk.start + 1)).cpu())
            assert not chunk.frames.is_pinned()
    assert ", ".join(log) == order
    assert spent.seconds == 1 if DEVICE == "cpu" else spent.seconds > 0


def test_writing_does_not_hold_up_the_caller_until_the_queue_is_full():
    written = []
    may_write = threading.Event()

    def write(frames):
        assert may_write.wait(60)
        written.append(int(frames))

    reused = torch.zeros(())
    with background.in_background(write) as submit:
        for number in range(background.MAX_WAITING):
            submit(reused.fill_(number))
        assert not written
        threading.Timer(0.05, may_write.set).start()
        submit(reused.fill_(background.MAX_WAITING))
        assert written
    assert written == list(range(background.MAX_WAITING + 1))


def test_no_frames_are_encoded_while_a_comparison_is_timed(monkeypatch, tmp_path):
    log = []

    def slow_write(frames):
        time.sleep(0.5)
        log.append("written")

    def slow_gif(path, fps):
        path.touch()
        return nullcontext(slow_write)

    def logged_panels(panels, *_):
        log.append("given")
        return panels["every step"]

    monkeypatch.setattr(writing, "_gif", slow_gif)
    monkeypatch.setattr(rendering, "side_by_side", logged_panels)
    assert status("generate --size 16x16 --frames 6 --compare -o", str(tmp_path / "both.gif")) == 0
    assert log == ["given", "written"] * 2


@pytest.mark.parametrize("count", [2, 100])
def test_a_writers_error_reaches_the_caller_and_nothing_follows_it(count):
    tried = []

    def write(frames):
        tried.append(int(frames))
        if frames == 1:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"), background.in_background(write) as submit:
        for number in torch.arange(count):
            submit(number)
    assert tried == [0, 1]


def test_ctrl_c_waits_for_the_frames_in_the_queue():
    written = []
    interrupted = threading.Event()

    def write(frames):
        assert interrupted.wait(60)
        written.append(int(frames))

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), background.in_background(write) as submit:
            for number in torch.arange(3):
                submit(number)
            threading.Timer(0.05, interrupted.set).start()
            os.kill(os.getpid(), signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert written == [0, 1, 2]
