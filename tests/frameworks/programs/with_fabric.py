import torch
import torch.nn.functional as F
from common import files_in, main, regression, weights
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger


def train(folder):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", loggers=CSVLogger(folder, version=0))
    fabric.launch()
    model, data = regression()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 2))

    def epoch():
        losses = []
        for x, y in loader:
            losses.append(F.mse_loss(model(x), y))
            fabric.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
            fabric.log("loss", fabric.all_reduce(losses[-1].detach().clone()))
        return {"gathered": fabric.all_gather(torch.stack(losses).detach()), "weights": weights(model)}

    state = {"model": model, "optimizer": optimizer}
    first = epoch()
    fabric.save(folder / "state.ckpt", state)
    second = epoch()
    fabric.load(folder / "state.ckpt", state)
    resumed = epoch()
    fabric.logger.save()
    return {
        "rank": fabric.global_rank,
        "epochs": [first, second],
        "resumed": resumed,
        "files": files_in(folder),
        "metrics": next(folder.rglob("metrics.csv")).read_text(),
    }


if __name__ == "__main__":
    main(train)
