"""Nothing leaves that the user did not send."""

import zipfile

import pytest
from harness import Command, Run, assert_identical, evaluate, job

from samestep.errors import UserError
from samestep.runs.identity import counted
from samestep.system import credentials

OWN = ("dataset._target_=toy.readers.with_token", "model._target_=toy.readers.Saving")


def secrets(word):
    url = f"https://me:login{word}@host/a.bin?id=3&X-Amz-Signature=signed{word}&X-Amz-Date=date{word}"
    settings = ("+dataset.token=${oc.env:HF_TOKEN}", f"+dataset.url='{url}'", f"+model.api_key=typed{word}")
    settings += (f"+dataset.storage_options={{key:id{word},secret:'in a dict {word}',anon:false}}",)
    return ("dataset=toy", *OWN, *settings), {"HF_TOKEN": f"hf_variable{word}"}


def all_bytes(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        yield path, path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())


@pytest.mark.parametrize("more", ["logger=wandb", pytest.param("--multirun", marks=pytest.mark.slow)])
def test_no_secret_is_stored_or_shown_and_a_renewed_one_continues_the_run(more, tmp_path, uninterrupted):
    said = ""
    mark = "s3cret".upper()  # and so not in this file, whose diff a run may store
    for word, stop, code in ((f"old{mark}", ["trainer.max_time=0.001"], 143), (f"new{mark}", [], 0)):
        settings, env = secrets(word)
        command = Command(*settings, *stop, more, "run.report=true", env=env)
        assert command.wait(linger=30) == code, command.output  # wandb's own monitor takes its time
        said += command.output
    (folder,) = [path.parent for path in (tmp_path / "outputs").rglob("run.json")]
    assert "Resuming" in said and mark not in said
    assert [path for path, data in all_bytes(tmp_path / "outputs") if mark.encode() in data] == []
    assert "https://<hidden>@host/a.bin?id=3&X-Amz-Signature=<hidden>" in (folder / "config.yaml").read_text()
    assert_identical(Run(folder), uninterrupted("dataset=toy"))

    with pytest.raises(UserError, match=r"dataset\.url held a secret.*Give dataset\.url again"):
        evaluate(f"checkpoint={folder}", *OWN)
    assert evaluate(f"checkpoint={folder}", *OWN, "dataset.url=null")["status"] == "finished"


@pytest.mark.slow
def test_a_sweep_keeps_no_secret_of_a_config_file(tmp_path):
    (folder := tmp_path / "mine/experiment").mkdir(parents=True)
    (folder / "mine.yaml").write_text("# @package _global_\nmodel:\n  api_key: " + "s3cret".upper())
    arguments = ("dataset=toy", *OWN, "experiment=mine", f"hydra.searchpath=[file://{folder.parent}]", "-m")
    command = Command(*arguments, "trainer.max_steps=1", f"hydra.sweep.dir={tmp_path}/sweep")
    assert command.wait() == 0 and (tmp_path / "sweep/multirun.yaml").is_file(), command.output
    assert [path for path, data in all_bytes(tmp_path / "sweep") if b"s3cret".upper() in data] == []


@pytest.mark.slow
def test_only_secrets_are_left_out_of_an_identity():
    def identity(*settings):
        return counted(job("dataset=toy", *settings).cfg)

    assert identity() == identity("+dataset.token=hf_abcdefgh", "+dataset.storage.password=1234")
    assert identity() == identity("+dataset.github_token=ghp_0123456789abcdefXYZ")
    assert identity("+dataset.url=https://host/a") == identity("+dataset.url='https://a:b/c@host/a?token=1'")
    for key, values in {
        "model.pad_token": ("end_of_text", "end_of_line"),
        "model.token": ("mean_pool", "cls_token"),
        "model.secret": ("true", "false"),
        "model.tokenizer": ("wordpieces", "characters"),
        "dataset.url": ("'https://host/get?id=1&sig=a'", "'https://host/get?id=2&sig=a'"),
        "dataset.name": ("hf://datasets/a/b@v1", "hf://datasets/a/b@v2"),
        "dataset.server": ("http://host:80/a@1", "http://host:80/b@1"),
    }.items():
        assert identity(f"+{key}={values[0]}") != identity(f"+{key}={values[1]}"), key


def test_a_variables_secret_is_hidden_under_any_key_and_in_any_error(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "0123456789abcdef")
    assert credentials.hidden({"headers": ["Bearer 0123456789abcdef"]}) == {"headers": ["Bearer <hidden>"]}
    error = UserError("Cannot read s3://id:word@bucket/a with 0123456789abcdef.")
    assert str(error) == "Cannot read s3://<hidden>@bucket/a with <hidden>."
