import torch
import with_trainer
from common import main


def train(folder):
    on_gpu = torch.cuda.is_available()
    device = {"use_cpu": not on_gpu, "ddp_backend": "nccl" if on_gpu else "gloo"}
    # Adam would blow up the rounding errors of small gradients, which differ between devices.
    return with_trainer.train(folder, **device, optim="sgd", learning_rate=0.1)


if __name__ == "__main__":
    main(train)
