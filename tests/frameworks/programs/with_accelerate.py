import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from common import files_in, main, regression, weights


def train(folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, data = regression()
    set_seed(1, device_specific=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, 2))

    def epoch():
        losses = []
        for x, y in loader:
            with accelerator.accumulate(model):
                losses.append(F.mse_loss(model(x), y))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
        return {"losses": torch.stack(losses).detach(), "weights": weights(model)}

    first = epoch()
    accelerator.save_state(folder)
    files = files_in(folder)
    second = epoch()
    accelerator.load_state(folder)
    return {
        "rank": accelerator.process_index,
        "gathered": gather_object([accelerator.is_main_process]),
        "epochs": [first, second],
        "files": files,
        "resumed": epoch(),
        "targets": torch.cat([accelerator.gather_for_metrics(y) for _, y in loader]),
    }


if __name__ == "__main__":
    main(train)
