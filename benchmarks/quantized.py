"""The errors of 8 and of 4 bits on DINOv2-small's real linear layers. Run: python benchmarks/quantized.py"""

import copy

import torch
import transformers

from diffusion_kit import practice_path
from diffusion_kit.data.images import load_image, to_tensor
from diffusion_kit.loading.weights import dense_weight, quantized_layer

torch.set_grad_enabled(False)
exact = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
layers = {name: layer for name, layer in exact.named_modules() if isinstance(layer, torch.nn.Linear)}
pictures = sorted(practice_path("practice-subject").glob("*.png"))
pixels = torch.stack([to_tensor(load_image(path).resize((224, 224))) for path in pictures])
wanted = exact(pixels).last_hidden_state

print("bits weights output")
for bits in (8, 4):
    model, errors = copy.deepcopy(exact), []
    for name, layer in layers.items():
        rounded = dense_weight(quantized_layer(layer, layer.weight, bits, torch.float32, torch.device("cpu")))
        errors.append((rounded - layer.weight).norm() / layer.weight.norm())
        model.get_submodule(name).weight.copy_(rounded)
    output = (model(pixels).last_hidden_state - wanted).norm() / wanted.norm()
    print(f"{bits} {torch.stack(errors).mean():.4f} {output:.4f}")
