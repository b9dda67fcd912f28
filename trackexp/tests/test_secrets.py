"""No secret reaches a run's files, and what only looks like one is kept."""

import sys

import pytest

import trackexp


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--token=s3cr3t seed=1", "--token=*** seed=1"),
        ("--hf-token s3cr3t --lr 1", "--hf-token *** --lr 1"),
        ("-password -s3cr3t", "-password ***"),
        ("++wandb.api_key=s3cr3t", "++wandb.api_key=***"),
        ("--apiKey=s3cr3t AWS_SECRET_ACCESS_KEY=s3cr3t", "--apiKey=*** AWS_SECRET_ACCESS_KEY=***"),
        ("--secret-key s3cr3t --client_secret s3cr3t", "--secret-key *** --client_secret ***"),
        ("--set=db.password=s3cr3t,=x", "--set=db.password=***"),
        ('--json {"token":"s3cr3t"}', '--json {"token":***'),
        ("db=postgres://me:s3cr3t@db.invalid/x", "db=postgres://me:***@db.invalid/x"),
        ("--use-auth-token --fast", None),
        ("--tokenizer gpt2 max_tokens=5 --token-file f --sort-key loss --bypass 1", None),
    ],
)
def test_the_command_line(tmp_path, monkeypatch, given, stored):
    monkeypatch.setattr(sys, "orig_argv", given.split())
    trackexp.init("a", root=tmp_path).finish()
    (record,) = trackexp.records(tmp_path)
    assert record.meta["attempts"][0]["command"] == (stored or given).split()


def test_a_command_that_is_given(tmp_path):
    trackexp.init("a", root=tmp_path, command=["train", "token=s3cr3t"]).finish()
    assert trackexp.records(tmp_path)[0].meta["attempts"][0]["command"] == ["train", "token=***"]
    with pytest.raises(TypeError, match="list of arguments"):
        trackexp.init("a", root=tmp_path, command="train")


def test_the_config_the_notes_and_the_error(tmp_path):
    kept = {"pad_token": "<pad>", "use_auth_token": True, "data": "abfss://box@store.invalid/x"}
    config = kept | {"hub": {"token": "s3cr3t"}, "tracker_token": "s3cr3t" * 3}
    run = trackexp.init("a", config, tmp_path)
    run.note(source="https://data.invalid/x?access_token=s3cr3t&v=1", password="s3cr3t")
    run.finish(PermissionError("s3cr3t was refused"))
    assert "s3cr3t" not in (run.path / "meta.json").read_text()
    (record,) = trackexp.records(tmp_path)
    assert record.config == kept | {"hub": {"token": "***"}, "tracker_token": "***"}
    assert record.meta["error"] == "PermissionError: *** was refused"
    with trackexp.init("a", config, tmp_path, resume=True) as run:
        assert run.resumed


@pytest.mark.parametrize(
    "flag", ["--password2", "--api-key-1", "--tokenValue", "--secret-key-base"]
)
def test_an_ending_does_not_hide_that_a_name_is_a_secrets(tmp_path, flag):
    trackexp.init("a", root=tmp_path, command=["train", flag, "abc", f"{flag}=abc"]).finish()
    (run,) = trackexp.records(tmp_path)
    assert run.meta["attempts"][0]["command"] == ["train", flag, "***", f"{flag}=***"]
