"""`Int4Linear` on PyTorch's tensors."""

import pytest
import tercel
import torch
from test_int4 import Layer


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 40)])
def test_a_layer_multiplies_pytorch_tensors(device, dtype, leading):
    layer = Layer(200, 24, scattered=True)
    linear = tercel.Int4Linear.from_gptq(
        **{name: torch.tensor(array, device=device) for name, array in layer.gptq().items()}
    )
    torch.manual_seed(0)
    x = torch.randn(*leading, 200, device=device).to(getattr(torch, dtype))
    y = linear(x)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    tolerance = 4e-3 if dtype == "float16" else 3e-2
    torch.testing.assert_close(
        y.float().cpu(), x.float().cpu() @ torch.tensor(layer.weights), rtol=tolerance, atol=tolerance
    )
