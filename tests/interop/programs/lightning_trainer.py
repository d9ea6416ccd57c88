"""Lightning's Trainer under DDP: `lightning_trainer.py gpu` or `lightning_trainer.py cpu`."""

import os
import sys

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def training_step(self, batch, number):
        loss = torch.nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))
        self.log("loss", loss, sync_dist=True)
        self.print(f"on {batch.device.type}: step {number} loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


lightning.seed_everything(0)
model, data = Regression(), torch.randn(64, 8)
lightning.Trainer(
    accelerator=sys.argv[1],
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_steps=4,
    logger=False,
    enable_progress_bar=False,
).fit(model, torch.utils.data.DataLoader(data, batch_size=4, pin_memory=sys.argv[1] == "gpu"))
