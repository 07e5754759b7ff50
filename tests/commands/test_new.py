"""samestep-new. tests/test_docs.py runs such a project from a wheel and from git."""

import pytest
from harness import job

from samestep.commands.launch import command_line
from samestep.commands.new import write_project
from samestep.errors import UserError


@pytest.mark.slow
def test_a_bare_command_trains_the_projects_task(train, tmp_path, monkeypatch):
    write_project(project := tmp_path / "Bird-Songs")
    monkeypatch.syspath_prepend(project)
    run = train(f"hydra.searchpath=[{project}/conf]", "trainer.max_epochs=4")
    assert run.result["name"] == "bird_songs-bird_songs" and run.result["metrics"]["val/accuracy"] > 90


def test_commands_find_the_working_directorys_conf_unless_another_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(command_line.CONF.parent)
    assert command_line.with_own_configs_first(["a=1"]) == (command_line.CONF, ["a=1"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/sampler").mkdir(parents=True)
    (tmp_path / "other").mkdir()
    then_ours = ["a=1", "-m", f"--config-dir={command_line.CONF}"]
    assert command_line.with_own_configs_first(["a=1", "-m"]) == (tmp_path / "conf", then_ours)
    assert command_line.with_own_configs_first(["a=1", "-cd", "other", "-m"]) == (
        tmp_path / "other",
        then_ours,
    )
    (mine := tmp_path / "conf/sampler/random.yaml").write_text("_target_: mine.Sampler")
    assert command_line.hidden_configs(job(f"hydra.searchpath=[{tmp_path}/conf]")) == [mine]


@pytest.mark.parametrize(
    "name", ["2cool", "my project", "class", "torch", "json", "roads", "tests", "no", "taken"]
)
def test_a_name_that_would_not_work_is_refused(name, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/README.md").write_text("mine")
    with pytest.raises(UserError, match=name):
        write_project(tmp_path / name)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]
