"""`hf.fuse` on tiny random models. The oracle is an unpatched copy of each."""

import contextlib
import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import pyfamilywise as fw
from pyfamilywise._linear import autograd, logits
from pyfamilywise.hf import fuse

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

K, EXACT = 211, {"samples": 10**6}
SIZES = {
    "vocab_size": K,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "phi": {},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
pytestmark = pytest.mark.filterwarnings("error:pyfamilywise")


@pytest.fixture(autouse=True)
def retrievals(monkeypatch):
    """The options of each call that took the fused route, which no layer is too small for."""
    monkeypatch.setattr(logits, "_TINY_ON_CPU", 0)
    calls, retrieve = [], autograd._retrieve
    monkeypatch.setattr(autograd, "_retrieve", lambda *a: calls.append(a[0]) or retrieve(*a))
    return calls


def fresh(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def pair(family="llama", bias=False, **changes):
    """A model whose logits are far from flat, and a copy."""
    model = fresh(family, **changes)
    nn.init.normal_(model.lm_head.weight, std=0.7)
    if bias:
        model.lm_head.bias = nn.Parameter(torch.randn(K) * 2)
    return model, copy.deepcopy(model)


def batch(rows=3):
    tokens = torch.randint(3, K, (rows, 9), generator=torch.Generator().manual_seed(1))
    unlabelled = torch.arange(9) <= torch.arange(rows)[:, None] % 6
    return {"input_ids": tokens, "labels": tokens.masked_fill(unlabelled, -100)}


def results(model, loss):
    return [loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]


def assert_near(actual, expected, tolerance=0.02):
    """The gradients' tolerance is for the fused layer's rounded products."""
    assert actual[0].dtype == expected[0].dtype
    assert actual[0].item() == pytest.approx(expected[0].item(), rel=tolerance / 10)
    for got, wanted in zip(actual[1:], expected[1:], strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm() + 1e-6


def assert_same_training(model, own, tolerance=0.02, fused=True, **inputs):
    output = model(**batch() | inputs)
    assert (output.logits is None) == fused
    wanted = results(own, own(**batch() | inputs).loss)
    assert_near(results(model, output.loss), wanted, tolerance)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_models_own(family, bias, retrievals):
    model, own = pair(family, bias)
    assert fuse(model, **EXACT) is model
    retrievals.clear()
    assert_same_training(model, own)
    assert len(retrievals) == 1


def test_no_logits_are_built():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            shapes.add(tuple(getattr(result, "shape", ())))
            return result

    model, own = pair("gemma2")
    for one, builds in (fuse(model), False), (own, True):
        shapes = set()
        with Shapes():
            one(**batch()).loss.backward()
        assert bool(shapes & {(27, K), (3, 9, K)}) == builds


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": batch()["labels"].flip(1)},
        {"ignore_index": 7, "labels": batch()["labels"].clamp_min(7)},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_arguments_of_the_loss(inputs):
    model, own = pair()
    assert_same_training(fuse(model, **EXACT), own, **inputs)


def test_tuples_and_positional_labels():
    model, own = pair()
    given = batch()
    loss, no_logits, *rest = fuse(model)(**given, return_dict=False)
    wanted = own(**given, return_dict=False)
    assert (no_logits, len(rest)) == (None, len(wanted) - 2)
    assert_near([loss], wanted[:1])
    names = list(inspect.signature(own.forward).parameters)
    assert model(*map(given.get, names[: names.index("labels") + 1])).logits is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_familywise_with_options_replaces_an_earlier_patch(wrapped):
    model, own = pair("granite", bias=True)
    options = {"temperature": 2.0, "label_smoothing": 0.1, "weight": torch.rand(K) + 1}
    fuse(fuse(model), fw.linear_familywise_loss, **options)
    if wrapped:
        model.lm_head.register_forward_hook(lambda *_: None)
    target, z = batch()["labels"][:, 1:].flatten(), own(**batch()).logits[:, :-1].flatten(0, 1)
    wanted = fw.familywise_loss(z, target, reduction="sum", **options) / (target >= 0).sum()
    with pytest.warns(UserWarning, match="has hooks") if wrapped else contextlib.nullcontext():
        assert_near(results(model, model(**batch()).loss), results(own, wanted), 1e-3)


def test_samples_and_generator_take_effect():
    def gradient(seed):
        fuse(model, samples=2, generator=torch.Generator().manual_seed(seed))
        return torch.autograd.grad(model(**batch()).loss, model.lm_head.weight)[0]

    model = fresh()
    assert 0 < gradient(0).any(1).sum() < K / 2
    assert torch.equal(gradient(0), gradient(0))
    assert not torch.equal(gradient(0), gradient(1))


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_after_the_patch(tied):
    model, own = pair(tie_word_embeddings=tied)
    for one in fuse(model, **EXACT), own:
        torch.manual_seed(0)
        one.resize_token_embeddings(K + 9, mean_resizing=False)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert_same_training(model, own, labels=torch.full((3, 9), K + 4))


@pytest.mark.parametrize("first", [False, True], ids=["lora_first", "fuse_first"])
@pytest.mark.parametrize("on_head", [False, True])
def test_lora(first, on_head):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj"] + ["lm_head"] * on_head
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    model, own = pair("granite")
    model = adapted(fuse(model, **EXACT)) if first else fuse(adapted(model), **EXACT)
    own = adapted(own)
    if on_head:
        with pytest.warns(UserWarning, match="output layer is wrapped"):
            assert_same_training(model, own, fused=False)
    else:
        assert_same_training(model, own)
    merged = [one.merge_and_unload().requires_grad_() for one in (model, own)]
    assert_same_training(*merged)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, own = pair()
    fuse(model, **EXACT).gradient_checkpointing_enable({"use_reentrant": reentrant})
    output = model(**batch())
    output.loss.backward()
    assert output.logits is None
    got = [output.loss, *(p.grad for p in model.parameters())]
    assert_near(got, results(own, own(**batch()).loss))


@pytest.mark.parametrize("family", ["gemma2", "cohere", "mixtral"])
def test_bfloat16(family):
    model, own = (one.bfloat16() for one in pair(family))
    assert_same_training(fuse(model, **EXACT), own, 0.05)


def test_accelerates_autocast_copies_and_pickles():
    model, own = pair("gemma2")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model, own = accelerator.prepare(fuse(model, **EXACT), own)
        assert inspect.signature(model.forward) == inspect.signature(own.forward)
        with pytest.raises(ValueError, match="forward was replaced"):
            fuse(own)
        assert_same_training(copy.deepcopy(model), own, 0.05)
        model, own = (accelerator.unwrap_model(m, keep_fp32_wrapper=False) for m in (model, own))
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model.lm_head.weight)
    for one in copies:
        assert_same_training(one, own)


@pytest.mark.parametrize("whole", [True, False], ids=["one_graph", "graph_break"])
def test_compile(whole, retrievals):
    torch.compiler.reset()
    model, own = pair("gemma2", bias=True)
    if not whole:
        model.model.forward = torch.compiler.disable(model.model.forward)
    compiled = torch.compile(fuse(model, **EXACT), backend="aot_eager", fullgraph=whole)
    retrievals.clear()
    assert_same_training(compiled, own, use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training(compiled, own, use_cache=False)
    assert len(retrievals) == 2
    assert model.eval()(**batch()).logits.shape == (3, 9, K)


def test_evaluation_generation_and_saving_are_unchanged(tmp_path):
    model, own = pair("gemma2")
    fuse(model, fw.linear_familywise_loss)(**batch())
    prompt = batch()["input_ids"]
    assert torch.equal(*(m.generate(prompt, max_new_tokens=3) for m in (model, own)))
    got, wanted = (m.eval()(**batch(), output_hidden_states=True) for m in (model, own))
    for name in "loss", "logits", "hidden_states":
        torch.testing.assert_close(got[name], wanted[name], rtol=0, atol=0)
    for one, name in (model, "fused"), (own, "own"):
        one.save_pretrained(tmp_path / name)
    saved = [{f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("fused", "own")]
    assert saved[0] == saved[1]
    loaded = type(model).from_pretrained(tmp_path / "fused").train()
    assert torch.equal(loaded(**batch()).logits, wanted.logits)


def test_a_failed_call_leaves_the_head_alone():
    model = fuse(fresh())
    with pytest.raises(IndexError, match="out of bounds"):
        model(**batch() | {"labels": torch.full((3, 9), K)})
    assert model.eval()(**batch()).logits.shape == (3, 9, K)


def trained(model, folder, **arguments):
    rows = [dict(zip(batch(), row, strict=True)) for row in zip(*batch(8).values(), strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        **arguments,
    )
    before = nn.utils.parameters_to_vector(model.parameters())
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    loss = trainer.train().training_loss
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    return torch.tensor(loss), moved, torch.tensor(trainer.evaluate()["eval_loss"])


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_trainer_with_accumulation(family, tmp_path, retrievals):
    model, own = pair(family)
    fuse(model, **EXACT)
    retrievals.clear()
    assert_near(trained(model, tmp_path), trained(own, tmp_path))
    assert len(retrievals) == 4


def test_trainer_that_needs_logits_gets_them_with_a_warning(tmp_path):
    model, own = pair()
    with pytest.warns(UserWarning, match="label_smoothing_factor"):
        got = trained(fuse(model), tmp_path, label_smoothing_factor=0.1)
    assert_near(got, trained(own, tmp_path, label_smoothing_factor=0.1), 1e-6)


def state(model):
    attributes = [
        {k: id(v) for k, v in vars(m).items() if k != "_fused_loss"} for m in model.modules()
    ]
    weights = [x.tolist() for x in model.state_dict().values()]
    return attributes, weights, torch.get_rng_state().tolist()


def test_the_check_changes_nothing():
    model = fresh("gpt2", resid_pdrop=0.5)
    model.transformer.h[0].eval()
    before = state(model)
    assert state(fuse(model)) == before
    assert all(p.grad is None for p in model.parameters())


def only_on_tensors(change):
    return lambda z: change(z) if torch.is_tensor(z) else z


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (only_on_tensors(lambda z: 30 * torch.tanh(z / 30)), "its own loss is"),
        (only_on_tensors(lambda z: z * 1.02), "its own loss is"),
        (lambda z: z.clamp(-30, 30), "clamp"),
        (lambda z: z.tanh().tanh(), "capped twice"),
        (lambda z: z * torch.ones(K), "unsupported operand"),
    ],
)
def test_a_new_model_that_disagrees_is_refused(change, reason, dtype):
    class Odd(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            z = change(self.lm_head(self.model(input_ids).last_hidden_state))
            return transformers.modeling_outputs.CausalLMOutput(self.loss_function(z, labels, K))

    model = Odd(fresh().config).to(dtype)
    before = state(model)
    with pytest.raises(ValueError, match=f"Odd cannot be fused.*{reason}"):
        fuse(model)
    assert (type(model), state(model)) == (Odd, before)


def test_other_models_and_losses_are_refused():
    class OwnLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            z = self.lm_head(self.model(input_ids).last_hidden_state)
            loss = functional.cross_entropy(z[0], labels[0])
            return transformers.modeling_outputs.CausalLMOutput(loss)

    custom, hooked = fresh(), OwnLoss(fresh().config)
    custom.loss_function = lambda *_, **__: 0
    hooked.lm_head.register_forward_hook(lambda *_: None)
    classifier = transformers.LlamaForSequenceClassification(custom.config)
    for model in custom, custom.model, classifier, OwnLoss(custom.config), hooked:
        with pytest.raises(ValueError, match=f"{type(model).__name__} cannot be fused"):
            fuse(model)
    with pytest.raises(TypeError, match="not a Linear"):
        fuse(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="loss must be"):
        fuse(fresh(), fw.familywise_loss)
    with pytest.raises(ValueError, match="cannot be replaced"):
        fuse(fresh()).loss_function = custom.loss_function


@pytest.mark.parametrize(
    "name",
    [
        "softcap",
        "reduction",
        "ignore_index",
        "linear_bias",
        "sparse_grad",
        "temperature",
        "samples",
    ],
)
def test_options_are_refused_at_once(name):
    model = fresh()
    with pytest.raises((TypeError, ValueError), match=name):
        fuse(model, **{name: 0})
    assert type(model) is transformers.LlamaForCausalLM


def test_transformers_is_not_imported_with_the_package():
    code = "import sys, pyfamilywise; pyfamilywise.hf.fuse; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
