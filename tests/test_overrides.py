"""Every override takes effect, or is refused before a run starts."""

import pytest
import torch

import pyfamilywise
from experiments.base import targets, training
from experiments.base.errors import ExperimentError
from experiments.driver import composing
from experiments.models import language
from experiments.models.hyper_adam import HyperAdam

OPTIMIZERS = sorted(path.stem for path in (composing.CONFIGS / "optimizer").glob("*.yaml"))
SHORT = {
    "uci": ["dataset=digits", "iterations=[5]"],
    "mnist": ["epochs=1", "last_tanh=false"],
    "language": ["steps=3", "held_out_windows=2"],
    "cifar100": ["epochs=1", "max_steps=3", "batch_size=16", "width=1", "precision=float32"],
}
# A loss with no plain form, which notes the options that it is called with.
FUSED = """
import torch

calls = []

def loss(input, linear_weight, target, *, linear_bias=None, samples=1):
    calls.append(samples)
    logits = torch.nn.functional.linear(input, linear_weight, linear_bias)
    return torch.nn.functional.cross_entropy(logits, target)
"""


def scores(record):
    row = record.rows()[-1]
    return {key: x for key, x in row.items() if not key.endswith(("_seconds", "_bytes"))}


@pytest.fixture
def entry(tmp_path):
    def write(name, text):
        (tmp_path / "loss").mkdir(exist_ok=True)
        (tmp_path / "loss" / f"{name}.yaml").write_text(
            f"# @package _global_\nloss: {name}\n{text}"
        )
        return str(tmp_path)

    return write


@pytest.mark.parametrize("experiment", SHORT)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_optimizer_that_is_named_takes_the_steps(planned, monkeypatch, experiment, optimizer):
    run = planned(experiment, *SHORT[experiment], f"+optimizer={optimizer}")
    stepper, steps = targets.locate(run.config.stepper["_target_"]), []
    assert optimizer.replace("gdtuo", "hyperadam").split("_")[0] in stepper.__name__.lower()
    step = stepper.step
    monkeypatch.setattr(stepper, "step", lambda self: (steps.append(type(self)), step(self)))
    run.make()
    assert steps == [stepper] * {"uci": 5, "mnist": 5}.get(experiment, 3)
    assert run.finished().config["optimizer"] == optimizer


def test_gdtuo_keeps_tied_weights_tied():
    model = language.tiny()
    before, optimizer = model.head.weight, HyperAdam(model.module, 1e-3, 1e-5)
    model.head(model.features(torch.randint(256, (2, 4)))).square().mean().backward()
    optimizer.step()
    assert model.head.weight is model.module[0].weight
    assert not torch.equal(model.head.weight, before)


def test_options_reach_every_run_of_each(jobs):
    option = "+criterion.label_smoothing=0.5"
    ((_, looped),) = jobs("uci", "+each.loss=[familywise,cross_entropy]", "+each.seed=[3]", option)
    single = jobs("uci", "loss=familywise,cross_entropy", "seed=3", option)
    assert looped == [job.runs[0] for job in single]
    assert [run["criterion"]["label_smoothing"] for run in looped] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ("each.criterion.temperature=[1,8]", "criterion.temperature=1,8"),
        ("each.lr=[0.1,0.2]", "stepper.lr=0.1,0.2"),
        ("+each={seed:[1,2]}", "seed=1,2"),
        ("criterion={temperature:8}", "criterion.temperature=8"),
        ("optimizer=glob(adam*)", "optimizer=adam,adamw"),
    ],
)
def test_other_spellings_give_the_same_runs(jobs, spelled, plain):
    own, wanted = ([run for job in jobs("uci", x) for run in job.runs] for x in (spelled, plain))
    assert own == wanted


def test_a_tilde_is_the_home_folder(jobs, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DATA_DIR", "~/data")
    ((_, (run,)),) = jobs("uci", "runs_dir='~/my runs'", "dataset=~/my.csv")
    paths = [run[key] for key in ("runs_dir", "data_dir", "dataset")]
    assert paths == [str(tmp_path / name) for name in ("my runs", "data", "my.csv")]


@pytest.mark.parametrize(
    "start", ["loss: mine", "# @package _global_", "# @package _global_\nloss: familywise"]
)
def test_an_entry_must_bear_its_files_name(jobs, tmp_path, start):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/mine.yaml").write_text(start + "\ncriterion: {_target_: torch.nn.NLLLoss}")
    with pytest.raises(ExperimentError, match=r"loss/mine\.yaml must start .* say `loss: mine`"):
        jobs("uci", "loss=mine", config_dir=str(tmp_path))


def test_mnist_tests_as_often_as_asked(run_of):
    assert [row["step"] for row in run_of("mnist", "epochs=1", "tests_per_epoch=4").rows()] == [
        2,
        3,
        4,
        5,
    ]


def test_gdtuo_refuses_a_negative_step(run_of):
    with pytest.raises(ExperimentError, match="must not be negative"):
        run_of("uci", "optimizer=gdtuo", "lr=-1")


def test_options_are_set_and_swept_with_no_plus(jobs):
    swept = jobs("mnist", "criterion.temperature=1,8", "lr=0.5", "optimizer.hyper_lr=0")
    assert [job.runs[0]["criterion"]["temperature"] for job in swept] == [1, 8]
    assert [swept[0].runs[0]["stepper"][key] for key in ("lr", "hyper_lr")] == [0.5, 0]


@pytest.mark.parametrize(
    "option",
    ["criterion.label_smoothing=0.5", "criterion.weight=" + str([1, 9] * 128)],
    ids=["smoothing", "weight"],
)
def test_the_fused_and_the_plain_form_get_the_same_options(run_of, option):
    fused, plain, without = (
        run_of("language", *SHORT["language"], "optimizer=adam", "lr=0.03", *more).rows()[-1][
            "perplexity"
        ]
        for more in ([option], [option, "fused_criterion=null"], [])
    )
    assert fused == pytest.approx(plain, rel=1e-3)
    assert fused != pytest.approx(without, rel=2e-3)


@pytest.mark.parametrize("experiment", SHORT)
def test_a_loss_with_only_a_fused_form(run_of, entry, tmp_path, monkeypatch, experiment):
    (tmp_path / f"fused_{experiment}.py").write_text(FUSED)
    monkeypatch.syspath_prepend(tmp_path)
    folder = entry("mine", f"criterion: {{}}\nfused_criterion: fused_{experiment}.loss")
    fused = run_of(
        experiment, *SHORT[experiment], "loss=mine", "criterion.samples=64", config_dir=folder
    )
    plain = run_of(experiment, *SHORT[experiment], "loss=cross_entropy")
    assert set(__import__(f"fused_{experiment}").calls) == {64}
    assert scores(fused) == pytest.approx(scores(plain), rel=1e-3)


@pytest.mark.parametrize("experiment", SHORT)
def test_retrieval_cross_entropy_trains_as_cross_entropy(run_of, monkeypatch, experiment):
    fused, samples = pyfamilywise.linear_retrieval_cross_entropy, set()

    def noting(*arguments, **options):
        samples.add(options["samples"])
        return fused(*arguments, **options)

    monkeypatch.setattr(pyfamilywise, "linear_retrieval_cross_entropy", noting)
    arguments = [experiment, *SHORT[experiment], "optimizer=sgd"]
    plain = scores(run_of(*arguments, "loss=cross_entropy"))
    own = scores(run_of(*arguments, "loss=retrieval_cross_entropy", "criterion.samples=64"))
    assert samples == {64}
    assert own == pytest.approx(plain, rel=0.05, abs=0.01)


def test_a_loss_entry_as_release_0_1_0_described_it(run_of, entry):
    text = "criterion:\n  _target_: pyfamilywise.FamilywiseLoss\n  label_smoothing: 0.1\n"
    text += "link: null\nfused_criterion: null"
    own = run_of("mnist", "epochs=1", "loss=smoothed", config_dir=entry("smoothed", text))
    assert scores(own) == scores(run_of("mnist", "epochs=1", "criterion.label_smoothing=0.1"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["uci", "iterations=100"], "iterations=100 is refused: it must be a valid list"),
        (["uci", "seed=abc"], "seed='abc' is refused"),
        (["uci", "validation_share=1.0"], "it must be less than 1"),
        (["uci", f"seed={2**64}"], "is refused: it must be less than"),
        (["uci", "seed=range(0)"], "has no values to sweep over"),
        (["uci", "loss=glob(x*)"], "matches no file in configs/loss/"),
        (["uci", "optimizer=sgd", "schedule.total_steps=9"], "would not read schedule.total_steps"),
        (["uci", "optimizer=sgd", "schedule={epochs:9}"], "would not read schedule.epochs"),
        (["uci", "optimizer=sgd", "schedule.max_lr=1", "lr=2"], "would not read stepper.lr"),
        (["uci", "optimizer=sgd", "schedule.max_momentum=0.5"], "needs schedule.cycle_momentum"),
        (["uci", "optimizer=dog_foreach", "stepper.init_eta=1"], "init_eta is not an option"),
        (["uci", "threads=0"], "threads=0 is refused"),
        (["uci", "+epochs=3"], "uci does not read the key epochs"),
        (["uci", "+each.epochs=[3]"], "uci does not read the key epochs"),
        (["uci", "seed=1", "+each.seed=[2]"], "seed is set both"),
        (["uci", "label=kind"], "would not read label"),
        (["uci", "experiment=mnist"], "does not read the key experiment"),
        (["uci", "device=gpu"], "it must name a device"),
        (["uci", "+device=cuda:99"], "device=cuda:99 needs a CUDA GPU"),
        (
            ["uci", "loss=cross_entropy", "criterion.temperature=8"],
            "not an option of torch.nn.CrossEntropyLoss",
        ),
        (["uci", "criterion.reduction=none"], "no single loss"),
        (["uci", "criterion._target_=nowhere.Loss"], "nowhere.Loss cannot be imported"),
        (["uci", "link=torch.softmax"], "would not read link"),
        (["uci", "fused_criterion=torch.add"], "would not read fused_criterion"),
        (["mnist", "optimizer=adam", "hyper_lr=1"], "stepper.hyper_lr is not an option"),
        (["mnist", "optimizer=dog", "averager.gamma=4"], "averager"),
        (["mnist", "schedule.max_lr=1"], "optimizer=gdtuo has no schedule"),
        (
            ["mnist", "schedule._target_=torch.optim.lr_scheduler.OneCycleLR"],
            "learns its step size",
        ),
        (["mnist", "loss=retrieval_cross_entropy"], "ends in a linear layer: add last_tanh=false"),
        (["language", "criterion._target_=torch.nn.CrossEntropyLoss"], "it calls the fused form"),
        (["language", "criterion.sparse_grad=true"], "adamw cannot take the sparse gradients"),
        (["proportions", "optimizer=adam"], "key optimizer. It is fitted on the CPU by L-BFGS"),
        (["proportions", "loss=retrieval_cross_entropy"], "has only a fused form"),
        (["proportions", "dataset=yeast", "test_share=0.5"], "yeast has a test file"),
        (["proportions", "dataset=yeast"], "there is no dataset=yeast"),
        (["support", "+loss=familywise"], "does not read the key loss. It trains nothing"),
        (["timing", "+costs.columns=3"], "does not read the key costs.columns"),
    ],
)
def test_refusals(run_of, tmp_path, arguments, message):
    with pytest.raises(ExperimentError, match=message):
        run_of(*arguments)
    assert not (tmp_path / "runs").exists()


def test_the_clocks_wait_for_the_gpu_that_is_named(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for device in ("cuda:1", "cpu", "cuda"):
        training.begin(0, device)
    assert chosen == [1, 0]
