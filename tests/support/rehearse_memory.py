"""Rehearses a preset's GPU memory at 480x832, with the real sizes of its generator, text encoder and VAE.

Run as `python rehearse_memory.py PRESET calls|live` on fake-cuda, with FAKE_CUDA_HOLLOW=1. It prints JSON.
"""

import json
import sys

import fake_cuda
import torch
import transformers

from specforce import Pipeline
from specforce.models.families import PRESETS, outline
from specforce.models.wan import family, text
from specforce.models.wan.decoder import WanDecoder
from specforce.models.weights import allocate
from specforce.utils import codec_output

CUDA = torch.device("cuda", 0)
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


def empty_text_encoder(file, dtype):
    config = transformers.UMT5Config(**UMT5_XXL, feed_forward_proj="gated-gelu", **text.ATTENTION)
    with torch.device("meta"):
        model = transformers.UMT5EncoderModel(config).to(dtype)
    model = model.to_empty(device="cpu").eval()
    model.encoder.embed_tokens.weight = model.shared.weight
    return model


def longest_prompt(texts, **options):
    ids = torch.ones(1, 511, dtype=torch.long)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids})


def empty_pipeline(name):
    text.load_text_encoder = empty_text_encoder
    text._load_tokenizer = lambda folder: longest_prompt
    family.WanFamily.text_encoder = lambda *_: text.TextEncoder(None, None, CUDA, torch.bfloat16, 512, False)
    family.WanFamily.codec = lambda *_: WanDecoder.random(CUDA, torch.float16)
    codec_output.PendingFrames.wait = lambda pending: pending._frames[:, :, :2, :2].clone()  # spares the host's memory
    model = outline(PRESETS[name].config, torch.bfloat16)
    allocate(model, CUDA)
    return Pipeline(model, PRESETS[name], name)


def calls(pipe):
    for number in range(3):
        pipe(f"prompt {number}")
        yield


def live(pipe):
    stream = pipe.stream("the first prompt")
    for _ in range(8):  # the window is full
        next(stream)
    for number in range(3):
        stream.switch(f"prompt {number}")
        next(stream)
        next(stream)
        yield


if __name__ == "__main__":
    pipe = empty_pipeline(sys.argv[1])
    captures = [fake_cuda.counts["captures"] for _ in globals()[sys.argv[2]](pipe)]
    figures = {
        "captures": captures,
        "peak_gb": round(fake_cuda.report()["peak_reserved_bytes"] / 1e9, 1),
        "encoder_stays": next(pipe.text_encoder.model.parameters()).is_cuda,
    }
    print(json.dumps(figures))
