"""Ways to change a checkpoint's files, and to see what that did."""

import json

import tercel
from safetensors.numpy import load_file, save_file


def logits(folder):
    return tercel.LLM(folder, cache_size="1MiB").logits([1, 2, 3])


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = tensors_in(folder) | changes
    save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors"
    )


def change_config(folder, changes, name="config.json"):
    """Makes the file if there is none."""
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
