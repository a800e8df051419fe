"""Further models and loops of the PyTorch programs."""

import logging

import lightning
import torch
from torch import nn
from torch.nn import functional

import tb_layerstats as ls
from benchmarks.reports.torch_parts import adam, batches, mlp, update, validate, watch


def supervise(run, model, criterion, optimizer, data, epochs=8):
    """Like `train`, but the product is told nothing of the loss."""
    with watch(run, model):
        for _ in range(epochs):
            model.train()
            for x, y in batches(data):
                update(criterion(model(x), y), optimizer)
            outputs = validate(model, criterion, data)
    return outputs


def fit_lightning(run, module, examples, epochs):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[ls.lightning.LayerStats(run.log_dir)] if run.log_dir else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(examples, 64, shuffle=True))


class Diffusion(nn.Module):
    """A conditional DDPM for images of 64 nearly equal pixels, with a linear schedule."""

    def __init__(self, conditions, length):
        super().__init__()
        self.net, self.betas = mlp(3 + conditions, 64, 64, 2), torch.linspace(1e-4, 0.02, length)
        self.kept = (1 - self.betas).cumprod(0)[:, None]

    def forward(self, x, time, condition):
        """Predicts the noise in `x`."""
        signal, noise = self.kept[time].sqrt(), (1 - self.kept[time]).sqrt()
        features = torch.cat([x.mean(1, keepdim=True), signal, noise, condition], 1)
        gain, level = self.net(features).chunk(2, 1)
        return gain * (x - signal * level) / (noise**2 + 0.01 * signal**2).sqrt()

    def fit(self, run, levels, conditions, steps):
        optimizer = adam(self)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        with watch(run, self):
            for _ in range(steps):
                picks, time = (torch.randint(len(a), (128,)) for a in (levels, self.betas))
                images, noise = levels[picks] + 0.1 * torch.randn(128, 64), torch.randn(128, 64)
                noisy = self.kept[time].sqrt() * images + (1 - self.kept[time]).sqrt() * noise
                update(functional.mse_loss(self(noisy, time, conditions[picks]), noise), optimizer)
                schedule.step()

    @torch.no_grad()
    def sample(self, conditions):
        x = torch.randn(len(conditions), 64)
        for time, beta in reversed(list(enumerate(self.betas))):
            noise = self(x, torch.full((len(x),), time), conditions)
            x = (x - beta * noise / (1 - self.kept[time]).sqrt()) / (1 - beta).sqrt()
            x += (time > 0) * beta.sqrt() * torch.randn_like(x)
        return x
