import lightning
import torch
import torch.nn.functional as F
from common import files_in, main, regression, weights
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, data = regression()
        self.loader = torch.utils.data.DataLoader(data, 2)
        self.losses = []

    def training_step(self, batch):
        loss = F.mse_loss(self.model(batch[0]), batch[1])
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch):
        self.log("evaluation", F.mse_loss(self.model(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(folder, epochs, checkpoint=None):
    module = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        logger=CSVLogger(folder, version=epochs),
        enable_progress_bar=False,
        enable_model_summary=False,
        log_every_n_steps=1,
    )
    trainer.fit(module, module.loader, module.loader, ckpt_path=checkpoint)
    return trainer, {
        "losses": torch.stack(module.losses),
        "evaluation": trainer.callback_metrics["evaluation"],
        "gathered": module.all_gather(module.losses[0]),
        "weights": weights(module),
    }


def train(folder):
    is_first_before_any_trainer = rank_zero_only(lambda: True, default=False)()
    trainer, first = fit(folder, 1)
    _, resumed = fit(folder, 2, trainer.checkpoint_callback.best_model_path)
    return {
        "rank": trainer.global_rank,
        "is_first": [is_first_before_any_trainer, rank_zero_only(lambda: True, default=False)()],
        "first": first,
        "resumed": resumed,
        "files": files_in(folder),
        "metrics": [path.read_text() for path in sorted(folder.rglob("metrics.csv"))],
    }


if __name__ == "__main__":
    main(train)
