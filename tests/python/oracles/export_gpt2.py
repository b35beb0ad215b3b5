"""Exports GPT-2 with ONNX Runtime's own tools: export_gpt2.py MODEL OUT DTYPE...

They need transformers 4.36, so this is a program of its own. MODEL is a folder, which may lack weights.
OUT gets float32.onnx, float16.onnx or both.
"""

import sys
from pathlib import Path

import torch
from onnxruntime.transformers.models.gpt2.gpt2_helper import Gpt2Helper, MyGPT2LMHeadModel
from transformers import GPT2Config

source, out = map(Path, sys.argv[1:3])
torch.manual_seed(0)
config = GPT2Config.from_pretrained(source)
has_weights = (source / "model.safetensors").exists()
model = MyGPT2LMHeadModel.from_pretrained(source) if has_weights else MyGPT2LMHeadModel(config)
Gpt2Helper.export_onnx(model.eval(), torch.device("cpu"), plain := str(out / "plain.onnx"))
for dtype in sys.argv[3:]:
    Gpt2Helper.optimize_onnx(
        plain, str(out / f"{dtype}.onnx"), dtype == "float16", config.n_head, config.n_embd
    )
