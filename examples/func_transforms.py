"""Per-sample gradients and an ensemble, with torch.func."""

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from tdict import NestedBatch


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))


def loss(weights: NestedBatch, data: NestedBatch) -> Tensor:
    prediction: Tensor = functional_call(model, dict(weights), data["x"])
    return (prediction - data["y"]).square().mean()


torch.manual_seed(0)
model = network()
weights = NestedBatch.from_module(model).detach()
data = NestedBatch(x=torch.randn(32, 4), y=torch.randn(32, 1))

gradients = vmap(grad(loss), in_dims=(None, 0))(weights, data)
print(gradients)
norms = sum(leaf.flatten(1).square().sum(1) for leaf in gradients.values()) ** 0.5
clipped = (gradients / torch.clamp(norms, min=1.0)).reduce("mean")
print(
    "loss:",
    loss(weights, data).item(),
    "after a clipped step:",
    loss(weights - 0.1 * clipped, data).item(),
)

ensemble = NestedBatch.stack(NestedBatch.from_module(network()) for _ in range(5)).detach()
print("losses of", len(ensemble.rows), "models:", vmap(loss, in_dims=(0, None))(ensemble, data))
