"""The Hugging Face Trainer on virtual and on real ranks: the time until it has started, and the memory.

    python benchmarks/trainer_start.py [--ranks 8] [--rounds 3]

It needs Linux, transformers and accelerate, and trains a tiny Llama on the CPU. The job has started when all
ranks are through their first step. Its memory is the proportional set size of all its processes at the end of
training, so a page that they share counts once. The exit code is 1 unless virtual ranks win on both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
LAUNCHERS = {"virtual": ["-m", "vcollect", "run"], "real": ["-m", "torch.distributed.run", *LOOPBACK]}
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def train(folder: Path) -> None:
    """The program of one rank."""
    import torch
    import torch.distributed as dist
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            step_ends.append(time.time())

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 8))]
    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    loss = Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train().training_loss

    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (os.getpid(), step_ends[0]))
    if dist.get_rank() == 0:
        processes = {pid for pid, _ in reports}
        if len(processes) > 1:
            processes.add(os.getppid())  # torchrun
        memory = sum(map(proportional_set_size, processes))
        result = {"started_at": max(end for _, end in reports), "bytes": memory, "loss": loss}
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def proportional_set_size(pid: int) -> int:
    """In bytes. Some sandboxes have no summary, and list only each mapping."""
    summary = Path(f"/proc/{pid}/smaps_rollup")
    lines = (summary if summary.exists() else summary.with_name("smaps")).read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def measure(kind: str, ranks: int) -> tuple[float, float, float]:
    """The seconds from the launch until the job has started, its memory in MiB, and its loss."""
    with tempfile.TemporaryDirectory() as folder:
        program = [f"--nproc-per-node={ranks}", __file__, "--train", folder]
        launched_at = time.time()
        job = subprocess.run(
            [sys.executable, *LAUNCHERS[kind], *program],
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        if job.returncode != 0:
            sys.exit(f"the job on {kind} ranks failed:\n{job.stderr}")
        result = json.loads(Path(folder, "result.json").read_text())
    return result["started_at"] - launched_at, result["bytes"] / 2**20, result["loss"]


def compare(ranks: int, rounds: int) -> int:
    measure("virtual", 1)  # Python compiles the modules, and the files get into the page cache
    runs = [{kind: measure(kind, ranks) for kind in LAUNCHERS} for _ in range(rounds)]
    print(f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores, the median of {rounds} runs")
    medians = {}
    for kind in LAUNCHERS:
        columns = zip(*(run[kind] for run in runs), strict=True)
        seconds, memory, loss = medians[kind] = list(map(statistics.median, columns))
        print(f"{kind:8} started after {seconds:5.1f} s, {memory:5.0f} MiB, loss {loss:.6f}")
    return int(not all(medians["virtual"][column] < medians["real"][column] for column in (0, 1)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ranks < 2 or args.rounds < 1:
        parser.error("expected at least 2 ranks and 1 round")
    if args.train is None:
        return compare(args.ranks, args.rounds)
    train(args.train)
    return 0


if __name__ == "__main__" and main():
    sys.exit(1)
