"""`vc.compat.transformers.patch` on one process, beside the stock model."""

import copy
import importlib
import importlib.metadata
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from libraries import require
from test_linear_logits import products
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import vcollect as vc
from vcollect.compat.transformers import patch, unpatch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native_only")]

LLAMA, GEMMA = "LlamaForCausalLM", "Gemma2ForCausalLM"


@pytest.fixture
def tiny():
    require("transformers")
    return importlib.import_module("tiny_models")


@pytest.fixture
def pair(tiny):
    """Makes a patched model and its stock twin."""

    def make(name=LLAMA, device="cpu", prepare=lambda model: model, options=(), **settings):
        models = [tiny.build(name, **settings).to(device) for _ in range(2)]
        assert patch(models[0], **dict(options)) is models[0]
        return [torch.manual_seed(2) and prepare(model) for model in models]

    return make


@pytest.mark.parametrize("options", [{}, {"chunk_size": 5}, {"skip_ignored": False, "round_logits": False}])
@pytest.mark.parametrize("name", [LLAMA, GEMMA, "PhiForCausalLM", "MixtralForCausalLM"])
def test_the_gradients_are_those_of_float64(tiny, pair, device, name, options):
    patched, stock = pair(name, device, options=options, experts_implementation="eager")
    for model in (patched, stock):
        if model.lm_head.bias is not None:
            model.lm_head.bias.detach().copy_(torch.linspace(-2, 2, tiny.CLASSES))
    tiny.assert_fused_like(patched, stock.double(), **tiny.batch(device=device))


def test_shift_labels_a_packed_batch_and_kept_logits(tiny, pair):
    models, batch = pair(), tiny.batch(rows=1)
    shifted = batch["input_ids"].roll(3).masked_fill(torch.arange(tiny.LENGTH) % 4 == 3, -100)
    positions = torch.arange(tiny.LENGTH)[None] % 4
    tiny.assert_fused_like(
        *models, **batch, shift_labels=shifted, position_ids=positions, num_items_in_batch=7
    )
    tiny.assert_fused_like(*models, **batch, shift_labels=shifted[:, -5:], logits_to_keep=5)
    tiny.assert_fused_like(*models, **batch | {"labels": batch["input_ids"] % 5}, ignore_index=2)


def test_a_z_loss_and_unused_classes(tiny, pair):
    tiny.assert_fused_like(*pair("BambaForCausalLM", z_loss_coefficient=0.5), **tiny.batch())
    if "InklingForCausalLM" in tiny.MODELS:
        batch = {name: x.clamp(max=59) for name, x in tiny.batch().items()}
        tiny.assert_fused_like(*pair("InklingForCausalLM", unpadded_vocab_size=60), **batch)


def test_a_loss_function_of_the_users_own(tiny, pair):
    def own(logits, labels, **_):
        kept = labels[:, 1:] != -100
        rows = (2 * logits[..., :-1, :].to(torch.float32))[kept].reshape(int(kept.sum()), -1)
        return (
            F.cross_entropy(rows, labels[:, 1:][kept], reduction="none", label_smoothing=0.2).square().mean()
        )

    models = pair()
    for model in models:
        model.loss_function = own
    tiny.assert_fused_like(*models, **tiny.batch())


def test_with_no_token_that_counts_the_mean_is_nan_and_the_gradient_zero(tiny, pair):
    batch = tiny.batch()
    for model in pair():
        outputs, gradients = tiny.step(model, **batch | {"labels": torch.full_like(batch["labels"], -100)})
        assert outputs.loss.isnan()
        assert len(gradients) == len([*model.parameters()])
        assert not any(x.any() for x in gradients.values())


def test_labels_by_position_and_results_as_a_tuple(tiny, pair):
    (patched, stock), batch = pair(), tiny.batch()
    arguments = inspect.signature(stock.forward).bind(**batch)
    arguments.apply_defaults()
    found, wanted = (model(*arguments.args, return_dict=False) for model in (patched, stock))
    assert found[1:] == (None,)
    torch.testing.assert_close(found[0], wanted[0])
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(tiny, pair, reentrant):
    models = pair(GEMMA)
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.assert_fused_like(*models, **tiny.batch())


@pytest.mark.parametrize("name", [LLAMA, GEMMA, "BartForCausalLM"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_close_to_float64_as_the_stock_model(tiny, pair, device, name, autocast):
    settings = {"dropout": 0.0} if name == "BartForCausalLM" else {}
    models = pair(name, device, lambda model: model if autocast else model.bfloat16(), **settings)
    batch = tiny.batch(rows=4, device=device)
    exact, exact_gradients = tiny.step(copy.deepcopy(models[1]).double(), **batch)
    errors, losses = [], []
    for model in models:
        model.forward = torch.autocast(device, torch.bfloat16, enabled=autocast)(model.forward)
        outputs, gradients = tiny.step(model, **batch)
        assert (outputs.logits is None) == (model is models[0])
        errors.append(
            torch.stack([(gradients[name] - x).norm() for name, x in exact_gradients.items()]).norm()
        )
        losses.append(outputs.loss)
    assert errors[0] < 1.1 * errors[1]
    assert losses[0].dtype == losses[1].dtype
    assert losses[0].item() == pytest.approx(exact.loss.item(), rel=2**-7)


@pytest.mark.parametrize("name", [LLAMA, GEMMA, "BartForCausalLM"])
def test_it_compiles_into_one_graph(tiny, pair, device, name):
    patched, stock = pair(name, device, **{"dropout": 0.0} if name == "BartForCausalLM" else {})
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    # Bart draws a number to decide whether to drop a layer, which breaks the stock model's graph too.
    is_whole = name != "BartForCausalLM"
    patched.compile(backend=backend, fullgraph=is_whole and torch.__version__ >= "2.13")
    for seed in (0, 1):
        tiny.assert_fused_like(patched, stock, **tiny.batch(seed=seed, device=device))
    assert backend.frame_count == 1 if is_whole else backend.frame_count > 1
    assert "forward" not in vars(patched.lm_head)
    assert patched.eval()(**tiny.batch(device=device)).logits is not None


def test_before_torch_2_13_fullgraph_is_refused_by_name(tiny, pair, monkeypatch):
    monkeypatch.setattr("vcollect.compat._transformers.layer._CAN_TRACE_REPLACING", False)
    patched, _ = pair()
    torch._dynamo.reset()
    patched.compile(backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"needs torch 2\.13"):
        patched(**tiny.batch())
    assert "forward" not in vars(patched.lm_head)


def test_a_graph_break_does_not_make_each_step_compile_again(tiny, pair):
    (patched, stock), graphs, counts = pair(), [], []
    patched.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch._dynamo.reset()
    patched.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(4):
        tiny.assert_fused_like(patched, stock, **tiny.batch())
        counts.append(len(graphs))
    assert counts[-1] == counts[0] > 1


def lora(**settings):
    require("peft")
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return lambda model: peft.get_peft_model(model, config)


def head_products(model, batch):
    """How many products of all the tokens with the output layer a step takes."""
    hidden = torch.empty(*batch["input_ids"].shape, model.config.hidden_size)
    return products(
        lambda: model(**batch).loss, vc.LinearLogits(hidden, model.get_output_embeddings().weight)
    )


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(tiny, pair, saved, patched_first):
    patched, stock = pair(prepare=lora(target_modules=["q_proj", "up_proj"], modules_to_save=saved))
    if not patched_first:
        assert patch(unpatch(patched)) is patched
    tiny.assert_fused_like(patched, stock, **tiny.batch())
    with patched.disable_adapter(), stock.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(patched(**tiny.batch()).loss, stock(**tiny.batch()).loss)


def test_ignored_rows_are_skipped_and_a_frozen_layer_costs_two_products(tiny, pair):
    batch = tiny.batch()
    share = (batch["labels"][:, 1:] != -100).sum().item() / batch["labels"].numel()
    for prepare, count in ((lambda model: model, 3), (lora(target_modules=["q_proj"]), 2)):
        found, stock = (head_products(model, batch) for model in pair(prepare=prepare))
        assert found - stock == pytest.approx(count * (share - 1))


def test_an_adapter_on_the_output_layer_is_refused(tiny, pair):
    patched, stock = pair(prepare=lora(target_modules=["lm_head"]))
    with pytest.raises(NotImplementedError, match=r"LlamaForCausalLM: it has an adapter"):
        patch(stock)
    assert stock(**tiny.batch()).logits is not None
    with pytest.raises(NotImplementedError, match="it has an adapter"):
        patched(**tiny.batch())


def test_any_other_call_is_the_stock_models(tiny, pair, tmp_path):
    (patched, stock), batch = pair(GEMMA), tiny.batch()
    assert torch.equal(patched(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)
    found, wanted = (model.eval()(**batch) for model in (patched, stock))
    assert all(torch.equal(found[name], wanted[name]) for name in ("loss", "logits"))
    assert torch.equal(*[model.generate(batch["input_ids"], max_new_tokens=3) for model in (patched, stock)])
    files = []
    for model in (patched, stock):
        model.save_pretrained(folder := tmp_path / str(len(files)))
        files.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert files[0] == files[1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_weights_of_its_own(tiny, pair, duplicate):
    patched, stock = pair()
    twin = duplicate(patched)
    for weight in patched.parameters():
        weight.detach().zero_()
    tiny.assert_fused_like(twin, stock, **tiny.batch())
    assert all(weight.grad is None for weight in patched.parameters())
    assert unpatch(twin)(**tiny.batch()).logits is not None
    assert patched(**tiny.batch()).logits is None


def test_what_a_stored_model_holds_of_vcollect_stays_as_it_was_released(tiny, pair):
    patched, stock = pair()
    added = {name: x for name, x in vars(patched).items() if name not in vars(stock)}
    method = added.pop("forward")
    named = type(method), type(method.__func__), added.pop("_replicate_for_data_parallel")
    assert [f"{x.__module__}.{x.__name__}" for x in named] == [
        f"vcollect.compat._transformers.forward.{name}"
        for name in ("Method", "FusedForward", "refuse_replicas")
    ]
    assert vars(method).keys() == {"__func__", "__self__"}
    assert method.__func__.__reduce__()[1] == (type(stock), None)
    assert added == {"_vcollect_options": {"skip_ignored": True}}


def test_patching_twice_is_patching_once_and_unpatch_leaves_no_trace(tiny, pair):
    patched, stock = pair()
    tiny.assert_fused_like(patch(patched, chunk_size=3), stock, **tiny.batch())
    assert unpatch(unpatch(patched)) is patched
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


def test_among_accelerates_wrappers_in_either_order(tiny, pair):
    require("accelerate")
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    patched, stock = pair()
    for module in (patched, patched.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=True))
    tiny.assert_fused_like(patched, stock, **tiny.batch())
    assert unpatch(patched)(**tiny.batch()).logits is not None
    tiny.assert_fused_like(patch(patched), stock, **tiny.batch())


@pytest.mark.parametrize("patched_first", [False, True])
def test_accelerate_unwraps_it(tiny, pair, patched_first):
    require("accelerate")
    from accelerate import Accelerator, state

    patched, stock = pair()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    try:
        prepared = (
            accelerator.prepare(patched) if patched_first else patch(accelerator.prepare(unpatch(patched)))
        )
        model = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
    outputs = model(**tiny.batch())
    assert outputs.logits is None
    assert outputs.loss.item() == pytest.approx(stock(**tiny.batch()).loss.item(), rel=2**-7)
    if patched_first:
        assert pickle.loads(pickle.dumps(model))(**tiny.batch()).loss.item() == pytest.approx(
            outputs.loss.item()
        )
    assert unpatch(model)(**tiny.batch()).logits is not None


def assert_another_thread_gets_logits_and_cannot_train(patched, stock, batch):
    with ThreadPoolExecutor(1) as other:
        logits = other.submit(patched, batch["input_ids"]).result()["logits"]
        assert torch.equal(logits, stock(batch["input_ids"]).logits)
        with pytest.raises(NotImplementedError, match="another thread"):
            other.submit(patched, **batch).result()


def test_another_thread_gets_logits_during_a_training_step_and_cannot_start_one(tiny, pair):
    (patched, stock), batch, own = pair(), tiny.batch(), None

    def meanwhile(**arguments):
        assert_another_thread_gets_logits_and_cannot_train(patched, stock, batch)
        return own(**arguments)

    own, patched.loss_function = patched.loss_function, meanwhile
    tiny.assert_fused_like(patched, stock, **batch)


def test_threads_stay_apart_where_a_graph_breaks(tiny, pair):
    (patched, stock), batch, pending = pair(num_hidden_layers=1), tiny.batch(), []

    @torch.compiler.disable
    def meanwhile(*_):
        if pending:
            pending.clear()  # the other thread comes through this hook too
            assert_another_thread_gets_logits_and_cannot_train(patched, stock, batch)

    patched.model.norm.register_forward_hook(meanwhile)
    torch._dynamo.reset()
    patched.compile(backend="eager")
    for _ in range(2):  # the second time, each thread finds the graphs of both
        pending.append(True)
        tiny.assert_fused_like(patched, stock, **batch)
    assert not pending
    assert "forward" not in vars(patched.lm_head)


def test_a_parametrisation_runs_once_in_each_step(tiny, pair):
    def normed(model):
        torch.nn.utils.parametrizations.spectral_norm(model.lm_head)
        return model

    tiny.assert_fused_like(*pair(prepare=normed), **tiny.batch())


@pytest.mark.parametrize("kind", ["forward_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_hook_on_the_output_layer_is_refused(tiny, pair, kind):
    model = pair()[0]
    getattr(model.lm_head, f"register_{kind}")(lambda *_: None)
    with pytest.raises(NotImplementedError, match="it has a hook"):
        model(**tiny.batch())


def test_resizing_the_vocabulary_afterwards(tiny, pair):
    def resized(model):
        model.resize_token_embeddings(80, mean_resizing=False)
        return model

    tiny.assert_fused_like(*pair(prepare=resized), **tiny.batch())


def in_place(logits):
    logits *= 2


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda x: x + 1, r"applies \+"),
        (lambda x: torch.ones(1) * x, "applies mul"),
        (lambda x: -2 * x, "not a positive number"),
        (lambda x: x * torch.ones(()), "not a positive number"),
        (lambda x: x.clamp(max=1), "applies clamp"),
        (lambda x: torch.cat([x]), "applies cat"),
        (lambda x: x.tanh().tanh(), "a second tanh"),
        (lambda x: x.half(), "applies half"),
        (lambda x: x.to(torch.bfloat16), "a cast to torch.bfloat16"),
        (lambda x: x.view(-1, 1), "a view of shape"),
        (lambda x: x[..., 0], "choice of classes"),
        (lambda x: x[None], "indexing"),
        (in_place, "in place"),
        (lambda x: x == 0, "a comparison"),
        (torch.no_grad()(lambda x: x * 2), "no_grad"),
        (lambda x: checkpoint(lambda x: x.logsumexp(-1), x, use_reentrant=True), "a reentrant checkpoint"),
    ],
)
def test_an_unknown_operation_on_the_logits_is_refused_and_changes_nothing(tiny, pair, operation, reason):
    patched, stock = pair()
    own, patched.loss_function = patched.loss_function, lambda logits, **_: operation(logits)
    with pytest.raises(NotImplementedError, match=f"LlamaForCausalLM: .*{reason}"):
        patched(**tiny.batch())
    assert "forward" not in vars(patched.lm_head)
    patched.loss_function = own
    tiny.assert_fused_like(patched, stock, **tiny.batch())


def test_other_ways_to_miss_the_stock_result_are_refused(tiny, pair):
    model, batch = pair()[0], tiny.batch()
    with pytest.raises(NotImplementedError, match="DataParallel"):
        model._replicate_for_data_parallel()  # which is how that class makes its replicas
    model.loss_function = lambda **_: torch.zeros(())
    with pytest.raises(NotImplementedError, match="does not compute a loss from its logits"):
        model(**batch)
    model.get_output_embeddings = lambda: torch.nn.Linear(1, 1)
    with pytest.raises(NotImplementedError, match="without calling that layer"):
        model(**batch)
    del model.get_output_embeddings
    model.lm_head.forward = lambda hidden: hidden
    with pytest.raises(NotImplementedError, match="replaced the layer's forward"):
        model(**batch)


def test_bad_arguments_are_named_and_change_nothing(tiny, monkeypatch):
    model = tiny.build(LLAMA)
    before = dict(vars(model))
    for arguments, options, error, message in [
        (model, {"softcap": 30.0}, ValueError, "takes no softcap"),
        (model, {"chunk_size": 0}, ValueError, "chunk_size is 0"),
        (model, {"skip_ignored": "yes"}, TypeError, "skip_ignored"),
        (model, {"accum_dtype": "bf16"}, ValueError, "accum_dtype is bf16"),
        (model.model, {}, NotImplementedError, "LlamaModel: its forward takes no labels"),
        (model.lm_head, {}, ValueError, "Linear holds 0 models"),
        (torch.nn.Sequential(model, tiny.build(LLAMA)), {}, ValueError, "holds 2 models"),
        ("gpt2", {}, TypeError, "model is str"),
    ]:
        with pytest.raises(error, match=message):
            patch(arguments, **options)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "4.57.0")
    with pytest.raises(NotImplementedError, match=r"transformers 4\.57\.0"):
        patch(model)
    assert vars(model) == before
