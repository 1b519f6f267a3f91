"""FP8 weights and activations in torch, as a reference for Transom's."""

import torch


def quantized(x):
    """Returns the FP8 values of each row of a torch tensor, and their scales."""
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def simulate_fp8(layers):
    """Rounds the weight of each linear layer to FP8, and has it round its inputs."""
    for module in layers.modules():
        if isinstance(module, torch.nn.Linear):
            values, scales = quantized(module.weight.data)
            module.weight.data = values.float() * scales
            module.register_forward_pre_hook(lambda _, x: (pair := quantized(x[0]))[0].float() * pair[1])
