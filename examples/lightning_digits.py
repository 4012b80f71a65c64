"""Lightning's Trainer on amp, with accumulation, clipping, a schedule and a moving average.

python examples/lightning_digits.py [--opt-level O2]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import amp
from amp.integrations.lightning import AmpPrecision


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Average(L.Callback):
    """In place of EMAWeightAveraging, which loses small updates on half weights."""

    def on_fit_start(self, trainer: L.Trainer, module: nn.Module) -> None:
        self.average, self.step = amp.EMA(module, decay=0.9), trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            self.average.update()

    def on_train_end(self, trainer: L.Trainer, module: nn.Module) -> None:
        module.load_state_dict(self.average.state_dict())


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, test = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])
    trainer = L.Trainer(
        plugins=AmpPrecision(opt_level=args.opt_level),  # the only line that amp needs
        callbacks=Average(),
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model := Classifier(), DataLoader(train, 32, shuffle=True))
    return trainer.test(model, DataLoader(test, 128))[0]["accuracy"]


if __name__ == "__main__":
    main()
