"""A small PyTorch job that knows nothing of tb_layerstats."""

import hashlib

import torch


def train(seed=0, steps=6, is_broken=False, wrap=lambda model: model, checkpoint=None):
    """Returns a digest of the weights and of the random state."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)]
    model = torch.nn.Sequential(*layers, *[torch.nn.Softmax(1)] * is_broken)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if checkpoint and checkpoint.exists():
        model.load_state_dict(torch.load(checkpoint))
    wrapped = wrap(model)
    for _ in range(steps):
        x = torch.randn(32, 4)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(wrapped(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
    if checkpoint:
        torch.save(model.state_dict(), checkpoint)
    state = [*model.state_dict().values(), torch.get_rng_state()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in state)).hexdigest()
