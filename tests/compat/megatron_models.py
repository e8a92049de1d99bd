"""Builds and trains tiny models of megatron-core, on the CPU or a GPU, with no Transformer Engine or Apex."""

import contextlib
import functools
import sys
import types

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

CLASSES, HIDDEN, LENGTH, BATCH, MICRO_BATCHES = 256, 64, 8, 3, 2
LEARNING_RATE = 0.1


def let_megatron_use_the_cpu():
    """Megatron names the GPU in many places, but needs none of its kernels here."""

    def on_the_cpu(factory, *args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    for name in ("zeros", "ones", "tensor"):
        setattr(torch, name, functools.partial(on_the_cpu, getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream, torch.cuda.stream = torch.cpu.Stream, torch.cpu.stream
    torch.cuda.current_stream = torch.cpu.current_stream
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *args: contextlib.nullcontext()


def supply_the_kernel_of_apex():
    """`gradient_accumulation_fusion` needs one product from Apex, which adds to `main_grad`."""

    def add_product(hidden, grad_output, main_grad):
        main_grad += grad_output.float().T @ hidden.float()

    apex = types.ModuleType("fused_weight_gradient_mlp_cuda")
    apex.wgrad_gemm_accum_fp32 = apex.wgrad_gemm_accum_fp16 = add_product
    sys.modules[apex.__name__] = tensor_parallel.layers.fused_weight_gradient_mlp_cuda = apex
    tensor_parallel.layers._grad_accum_fusion_available = True


class LayerNorm(torch.nn.LayerNorm):
    """Megatron's wrapper of torch's refuses sequence parallelism, which needs only this mark."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


def split_ranks(device, tensor=2, pipeline=1):
    """What is left of the ranks goes to data parallelism."""
    if parallel_state.model_parallel_is_initialized():
        if (tensor, pipeline) == parallel_sizes():
            return
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, create_gloo_process_groups=False)
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def parallel_sizes():
    return (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    )


def gpt(device, *, tied=False, dtype=torch.float32, kind=GPTModel, arguments=None, **settings):
    """This rank's part of a model with one layer for each pipeline stage. `settings` go to its config."""
    torch.manual_seed(0)
    tensor, pipeline = parallel_sizes()
    config = TransformerConfig(
        num_layers=pipeline,
        hidden_size=HIDDEN,
        num_attention_heads=2,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu_initialization=True,
        init_method_std=0.1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        calculate_per_token_loss=True,
        transformer_impl="local",
        **settings,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = LayerNorm
    block = TransformerBlockSubmodules([layer], LayerNorm)
    arguments = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
        "share_embeddings_and_output_weights": tied,
        "mtp_block_spec": get_gpt_mtp_block_spec(config, block, False) if config.mtp_num_layers else None,
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
        **(arguments or {}),
    }
    return kind(config, block, CLASSES, LENGTH, **arguments).to(device, dtype)


def wrapped(model, **options):
    """The list of chunks that Megatron's training script would hold. `options` are those of its DDP."""
    config = model.config
    if config.bf16 or config.fp16:
        model = Float16Module(config, model)
    model = DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options), model
    )
    config.no_sync_func, config.finalize_model_grads_func = model.no_sync, finalize_model_grads
    return [model]


def batch(device, seed=0):
    """A model's arguments. The sequences have different numbers of tokens that count."""
    generator = torch.Generator().manual_seed(2 * seed + parallel_state.get_data_parallel_rank())
    tokens = torch.randint(CLASSES, (BATCH, LENGTH), generator=generator)
    positions = torch.arange(LENGTH).repeat(BATCH, 1)
    counts = positions >= torch.randint(LENGTH - 2, (BATCH, 1), generator=generator)
    padding = torch.tensor([-100, -1, 0])[:, None]
    tensors = {
        "input_ids": tokens,
        "position_ids": positions,
        "attention_mask": torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool(),
        "labels": torch.where(counts, (tokens + 1) % CLASSES, padding),
        "loss_mask": counts.float(),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def whose_loss(loss):
    """Tells from the graph: "megatron", vcollect's "unfused" loss of logits, or its "fused" layer."""
    owners = {
        "_VocabParallelCrossEntropyBackward": "megatron",
        "LossFunctionBackward": "unfused",
        "_PerRowOutputsBackward": "fused",
    }
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
    return {owners[node.name()] for node in seen if node.name() in owners}


def train(chunks, device, steps):
    """Steps of SGD under Megatron's own schedule. Returns the losses, and each step's gradients."""
    (model,), losses, gradients, owners = chunks, [], [], set()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    masters = {name: weight.detach().float().clone() for name, weight in trained.items()}

    def forward_step(batches, chunk):
        inputs = next(batches)

        def loss_func(token_losses):
            owners.update(whose_loss(token_losses))
            mask = inputs["loss_mask"].view(-1)
            masked = token_losses.view(-1) * mask
            losses.append(masked.detach().cpu())
            return masked.sum(), mask.sum().int(), {}

        return chunk(**inputs), loss_func

    for step in range(steps):
        model.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=(batch(device, MICRO_BATCHES * step + at) for at in range(MICRO_BATCHES)),
            model=chunks,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        gradients.append({name: weight.main_grad.cpu().clone() for name, weight in trained.items()})
        # With a distributed optimizer only this rank's shard of the gradient is right, and so of the weights.
        # The all-gather in the next forward has to bring the rest.
        for name, weight in trained.items():
            masters[name] -= LEARNING_RATE * weight.main_grad
            weight.data.copy_(masters[name])
    return {"losses": losses, "gradients": gradients, "owners": sorted(owners)}
