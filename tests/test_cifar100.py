"""The input path, DoG and resuming."""

import copy
from types import SimpleNamespace

import dog
import pytest
import torch
import torchvision

import trackexp
from experiments import cifar100
from experiments.base import checkpoints, training
from experiments.base.errors import ExperimentError
from experiments.data.augment import Batches
from experiments.data.images import Images
from experiments.models import stock_resnet
from experiments.models.foreach_dog import ForeachAverager, ForeachDoG
from experiments.models.resnet import resnet18
from scripts.sections import cifar100_claims

SHORT = ["max_steps=2", "epochs=3", "batch_size=16", "precision=float32"]


def test_resnet18_has_its_published_size():
    assert sum(parameter.numel() for parameter in resnet18(100, 64, 1).parameters()) == 11_220_132


def test_leaving_taps_out_changes_neither_the_function_nor_dogs_steps():
    inputs, labels = torch.randn(8, 3, 32, 32, dtype=torch.float64), torch.arange(8)
    outcomes, sizes = [], []
    for make in (lambda k: torchvision.models.resnet18(num_classes=k), stock_resnet.resnet18):
        torch.manual_seed(0)
        model = make(100).double()
        optimizer = dog.DoG(model.parameters(), reps_rel=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        outcomes.append([model(inputs), model.eval()(inputs), optimizer.param_groups[0]["eta"][0]])
        sizes.append(sum(parameter.numel() for parameter in model.parameters()))
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)
    assert sizes[1] < 0.5 * sizes[0]


def test_batches_are_crops_and_flips_of_the_padded_images():
    images = Images(torch.randint(256, (400, 6, 6, 3), dtype=torch.uint8), torch.arange(400))
    planes = images.pixels.permute(0, 3, 1, 2).float()
    mean, deviation = (
        planes.mean((0, 2, 3), True),
        planes.std((0, 2, 3), correction=0, keepdim=True),
    )
    padded = (torch.nn.functional.pad(planes, [1] * 4) - mean) / deviation
    batches, seen, kinds = Batches(images, images, 1, torch.device("cpu")), [], set()
    for inputs, labels in batches.train(64, training.generator(0)):
        assert inputs.is_contiguous(memory_format=torch.channels_last)
        for image, label in zip(inputs, labels.tolist(), strict=True):
            crops = padded[label].unfold(1, 6, 1).unfold(2, 6, 1).flatten(1, 2).transpose(0, 1)
            distances = (torch.cat([crops, crops.flip(3)]) - image).abs().amax((1, 2, 3))
            assert distances.min() < 1e-4
            seen.append(label)
            kinds.add(int(distances.argmin()))
    assert (sorted(seen), len(kinds)) == (list(range(400)), 18)
    torch.testing.assert_close(torch.cat([x for x, _ in batches.test()]), padded[..., 1:-1, 1:-1])


def test_foreach_dog_follows_the_package():
    model, inputs = resnet18(5, 2, 2).double(), torch.randn(8, 3, 32, 32, dtype=torch.float64)
    outcomes = []
    for stepper, averager in (
        (dog.DoG, dog.PolynomialDecayAverager),
        (ForeachDoG, ForeachAverager),
    ):
        own = copy.deepcopy(model)
        optimizer, average = (
            stepper(own.parameters(), reps_rel=1e-3, weight_decay=0.01),
            averager(own, 8),
        )
        for _ in range(12):
            optimizer.zero_grad()
            own(inputs).square().mean().backward()
            optimizer.step()
            average.step()
        outcomes.append(
            [
                own.state_dict(),
                average.averaged_model.eval()(inputs),
                optimizer.param_groups[0]["eta"],
            ]
        )
    torch.testing.assert_close(*outcomes)


def interrupt_at(epoch, monkeypatch):
    """Stops a run after it has logged an epoch, and in the middle of saving it."""
    save = torch.save

    def cut_short(state, file):
        if state["epoch"] == epoch:
            monkeypatch.setattr(torch, "save", save)
            file.write(b"half")
            raise KeyboardInterrupt
        save(state, file)

    monkeypatch.setattr(torch, "save", cut_short)


@pytest.mark.parametrize(
    ("optimizer", "epoch"),
    [("dog", 1), ("dog", 3), ("sgd", 2), ("dog_foreach", 2), ("prodigy", 2), ("adamw", 2)],
)
def test_a_resumed_run_ends_with_the_same_bits(run_of, monkeypatch, optimizer, epoch):
    arguments = ["cifar100", *SHORT, f"optimizer={optimizer}"]
    clock = iter(range(10**6))  # Each epoch then takes exactly one second.
    monkeypatch.setattr(trackexp._timers, "_settled_time", lambda: next(clock))
    interrupt_at(epoch, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_of(*arguments)
    resumed, unbroken = run_of(*arguments), run_of(*arguments, "force=true")
    assert (len(resumed.meta["attempts"]), len(unbroken.meta["attempts"])) == (2, 1)
    assert resumed.rows() == unbroken.rows()
    assert [row["train_seconds"] for row in resumed.rows()] == [1, 2, 3]
    models = (checkpoints.load(run.path / "checkpoint.pt")["model"] for run in (resumed, unbroken))
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["cut", "flipped", "code"])
def test_a_damaged_checkpoint_is_named_and_kept(run_of, monkeypatch, tmp_path, damage):
    interrupt_at(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_of("cifar100", *SHORT)
    (path,) = tmp_path.glob("runs/*/checkpoint.pt")
    data = path.read_bytes()
    if damage == "code":
        torch.save({"format_version": 1, "hook": print}, path)
    else:
        weights = checkpoints.load(path)["model"]["12.weight"].numpy().tobytes()
        path.write_bytes(data[:-500] if damage == "cut" else data.replace(weights, weights[::-1]))
    data = path.read_bytes()
    with pytest.raises(ExperimentError, match=r"checkpoint\.pt is damaged"):
        run_of("cifar100", *SHORT)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "change", [["stepper.reps_rel=1e30"], ["optimizer=sgd", "stepper.lr=1e30"]]
)
def test_a_run_that_diverges_is_failed(run_of, tmp_path, change):
    with pytest.raises(ExperimentError, match="the run diverged"):
        run_of("cifar100", *SHORT, *change)
    assert trackexp.read_runs(tmp_path / "runs")["status"].tolist() == ["failed"]


@pytest.mark.parametrize(("optimizer", "size"), [("dog", "reps_rel"), ("sgd", "lr")])
def test_divergence_can_be_the_result(run_of, optimizer, size):
    arguments = ["cifar100", *SHORT, f"optimizer={optimizer}", "may_diverge=true"]
    assert [row["diverged"] for row in run_of(*arguments).rows()] == [0, 0, 0]
    assert run_of(*arguments, f"stepper.{size}=1e30").rows()[-1]["diverged"] == 1


def test_the_noted_answers_are_those_that_were_scored(run_of):
    run = run_of("cifar100", *SHORT, "note_answers=true")
    notes, rows = run.meta["notes"], run.rows()
    for name, row in (("early", rows[0]), ("last", rows[-1])):
        right = cifar100_claims.unpacked(notes[f"{name}_answers"], notes["test_images"])
        assert right.mean() == row["test_accuracy"] > 0


def test_the_processors_clock_leaves_out_waiting(run_of, monkeypatch):
    ticks = iter(range(0, 10**6, 7))
    monkeypatch.setattr(cifar100, "time", SimpleNamespace(process_time=lambda: next(ticks)))
    rows = run_of("cifar100", *SHORT, "clock=processor").rows()
    assert [row["train_seconds"] for row in rows] == [7, 14, 21]


def test_a_narrow_network_trains_without_bfloat16(command, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    overrides = "profile=quick", "precision=float32", "threads=1", "epochs=1"
    result = command("experiments.cifar100", *overrides)
    assert result.returncode == 0, result.stderr
