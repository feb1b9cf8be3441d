"""The outputs of the original models, which lie outside the repository."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from specforce import Window, generate, load_model
from specforce.ops.testing.cases import relative_error
from specforce.verifiers import FixedDepths
from support import DEVICE, ROOT

GOLDEN = ROOT / "tests/golden/wan-tiny"
LINGBOT = GOLDEN.with_name("lingbot-tiny")


def golden_error(name, dtype=torch.float32, precision="native", **options):
    path = GOLDEN / "cases" / f"{name}.safetensors"
    case, settings = load_file(path, DEVICE), json.loads(safe_open(path, "pt").metadata()["settings"])
    lora = GOLDEN / "lora.safetensors" if "lora" in settings else None
    result = generate(
        load_model(GOLDEN, lora, device=DEVICE, dtype=dtype, precision=precision),
        {0: case["prompt_embeds"]} | {frame: case[f"prompt_embeds_{frame}"] for frame in settings.get("switch", [])},
        noise=case["noise"],
        window=Window(settings["chunk"], settings["sink"], settings["size"], settings.get("relative", False)),
        verifier=FixedDepths(case["depths"]) if "depths" in case else None,
        initial_latents=case.get("initial_latents"),
        keep_sink=settings.get("keep_sink", True),
        **options,
    )
    assert "depths" not in case or torch.equal(result.depths, case["depths"].long())
    return relative_error(result.latents, case["latents"].double())
