"""Write a Wan folder of random weights, with prompt embeddings to match, to try `specforce generate` on.

python examples/random_checkpoint.py FOLDER [--full]
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from specforce.models.config import WanConfig
from specforce.models.names import checkpoint_views
from specforce.models.wan import random_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="a new folder")
parser.add_argument("--full", action="store_true", help="the 1.3B model's sizes (2.8 GB) in place of a tiny model's")
args = parser.parse_args()
if args.folder.exists() and any(args.folder.iterdir()):
    parser.error(f"{args.folder} is not empty")

config = WanConfig() if args.full else WanConfig(dim=256, ffn_dim=512, num_heads=2, num_layers=2, text_dim=64)
weights = checkpoint_views(random_model(config, dtype=torch.bfloat16))
prompt = torch.randn(1, 32, config.text_dim, generator=torch.Generator().manual_seed(0))

args.folder.mkdir(parents=True, exist_ok=True)
copies = {name: view.clone(memory_format=torch.contiguous_format) for name, view in weights.items()}
save_file(copies, args.folder / "diffusion_pytorch_model.safetensors")
save_file({"prompt_embeds": prompt}, args.folder / "prompt.safetensors")
(args.folder / "config.json").write_text(json.dumps(asdict(config), indent=2))
