"""The docs' code and commands run."""

import ast
import doctest
import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, Command, assert_identical, execute, job
from PIL import Image

import samestep
from samestep import schedules
from samestep.commands import main
from samestep.config import checks
from samestep.data import samplers

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TASKS = ("language", "retrieval", "traffic")
HAS_ALL_TASKS = all((ROOT / "src/samestep/tasks" / name).exists() for name in TASKS)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def saved_task(tmp_path, monkeypatch):
    """A working directory with what docs/your-code.md tells its reader to save."""
    page = (ROOT / "docs/your-code.md").read_text().partition("## A new task")[2].partition("```bash")[0]
    files = re.findall(r"`([\w/]+\.(?:py|yaml))`[^`]*```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    assert len(files) == 3 and len(files[0][1].splitlines()) <= 60
    for name, text in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def project(saved_task, tmp_path, monkeypatch):
    """The same, with some pictures."""
    rng = np.random.default_rng(0)
    for index in range(300):
        pixels = rng.integers(120, size=(20, 24, 3), dtype=np.uint8)
        pixels[..., index % 3] += 120
        (folder := tmp_path / f"data/flowers/{'rgb'[index % 3]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    monkeypatch.setenv("SAMESTEP_DATA", str(tmp_path / "data"))
    return tmp_path


@pytest.mark.slow
def test_the_new_task_page(project, train):
    flowers = (
        f"hydra.searchpath=[{project}/conf]",
        "dataset=flowers",
        "dataset.size=16",
        "loader.batch_size=40",
    )
    # BatchNorm's running statistics need some steps, in which the weights must not move much.
    settings = (*flowers, "trainer.max_epochs=12", "optimizer.lr=1e-4", "best.split=null")
    run = train(*settings, "run.report=true")
    assert run.result["metrics"]["test/accuracy"] == 100 and (run.dir / "report.html").exists()
    brief = (*settings, "trainer.max_epochs=2")
    train(*brief, dir=project / "stopped", stop_at="train after 7")
    assert_identical(train(*brief, "trainer.devices=3", dir=project / "stopped"), train(*brief))
    assert execute(job(*flowers, "sampler=weighted", "debug=verify"))["status"] == "finished"


PUBLIC = [getattr(samestep, name) for name in samestep.__all__]
PUBLIC += [schedules.cosine, schedules.multistep]
PUBLIC += [getattr(samplers, f"{kind}Sampler") for kind in ("Identity", "Random", "Sequential", "Weighted")]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_every_public_name_has_an_example_that_runs(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(inspect.getmodule(public)) | {"samestep": samestep, "torch": torch}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def commands_in(text):
    """Each call of one of the scripts, from its name on, as a shell would split it."""
    text = text.replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="([^"]*)"', text, re.MULTILINE):
        text = text.replace(f'{name}="{value}"', "").replace(f"${name}", " ".join(value.split()))
    for script, rest in re.findall(
        r"(src/(?:train|eval|predict|replay|export)\.py|scripts/slurm\.sbatch)( [^`\n]*|$)", text, re.M
    ):
        yield ["src/train.py" if "slurm" in script else script, *shlex.split(rest, comments=True)]


def documented_commands():
    found = [
        command for page in PAGES for command in commands_in(re.sub(r"(?m)^\$ .*", "", page.read_text()))
    ]
    for script in (ROOT / "src").glob("*.py"):
        found += commands_in(ast.get_docstring(ast.parse(script.read_text())))
    examples = re.findall(r"python src/.*?(?=  |$)", (ROOT / "conf/hydra/default.yaml").read_text(), re.M)
    return list(
        {shlex.join(command): command for command in [*found, *commands_in("\n".join(examples))]}.values()
    )


class Composed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("command", documented_commands(), ids=shlex.join)
def test_every_command_parses_and_composes_as_it_is_written(command, saved_task, monkeypatch):
    """Through the script, argparse and Hydra, up to the point where a job would be launched."""
    if not HAS_ALL_TASKS:
        pytest.skip("the docs show all tasks")

    def check(job):
        checks.check(job)
        if job.settings.federation:
            pytest.importorskip("samestep.federated.study").settings_of(job)
        raise Composed

    def submit(*_, **__):
        raise Composed

    for name in ("ca.pem", "hub.pem", "hub.key", "north.key", "north.key.pub", "south.key", "south.key.pub"):
        Path(name).touch()
    shutil.copytree(
        ROOT / "conf", "conf", dirs_exist_ok=True
    )  # the clone's, with the reader's new task in it
    shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    monkeypatch.setattr(main.command_line, "CONF", saved_task / "conf")
    monkeypatch.setattr(main, "start", check)
    monkeypatch.setattr("submitit.AutoExecutor", submit)
    monkeypatch.setattr("samestep.commands.launch.side_by_side.SideBySide.run", submit)
    monkeypatch.setattr(main.signals, "exit_at_once", lambda: None)
    for name in ("SAMESTEP_SWEEP", "HYDRA_FULL_ERROR"):
        monkeypatch.setenv(name, "")  # `main` sets them
    monkeypatch.setattr(sys, "argv", list(command))
    with pytest.raises(SystemExit, match="0") if "--help" in command else pytest.raises(Composed):
        runpy.run_path(str(ROOT / command[0]), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        if target.stem in (*TASKS, "search") and not target.exists():
            continue  # a shipped task may have been deleted
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readmes_make_targets_exist():
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)", (ROOT / "README.md").read_text(), re.MULTILINE))
    listed = subprocess.run(
        ["make", "-s", "help"], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert {"train", "test"} <= named <= set(re.findall(r"^make (\S+)", listed, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_ALL_TASKS, reason="it shows all tasks")
def test_the_readmes_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_OUTPUTS", str(tmp_path / "outputs"))
    lines = [
        line
        for block in blocks("README.md", "bash")
        for line in block.splitlines()
        if line.startswith("python")
    ]
    assert len(lines) >= 4
    for line in lines:
        _, script, *arguments = shlex.split(line, comments=True)
        brief = ["trainer.max_steps=2"] if script == "src/train.py" and "--help" not in arguments else []
        command = Command(
            *arguments, *brief, script=script[4:-3], quick=False, env={"CUDA_VISIBLE_DEVICES": ""}
        )
        assert command.wait() == 0, f"{line}\n{command.output}"


def script_of(page):
    """A page's `bash` blocks, all but the first, which installs."""
    return "".join(blocks(page, "bash")[1:])


@pytest.mark.slow
@pytest.mark.skipif(not HAS_ALL_TASKS, reason="it trains on traffic")
def test_the_tutorial(tmp_path, monkeypatch):
    (tmp_path / "src").symlink_to(ROOT / "src")
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-ec", script_of("docs/start.md")], env=env, capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0 and "warning" not in said.lower(), said
    assert "first and second: They agree at all 352 steps, and end at the same weights." in said
    assert (
        "first and slower: They part at step 201, in loss" in said
        and "Over seeds" in said
        and "STID(" in said
    )


@pytest.mark.slow
def test_installed_outside_the_checkout(project, tmp_path_factory):
    """From a wheel and from git, which must give the same files. Each environment borrows this one's dependencies."""
    place = tmp_path_factory.mktemp("install")
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SAMESTEP", "PYTHONPATH"))}
    env["CUDA_VISIBLE_DEVICES"] = ""

    def run(*line):
        done = subprocess.run(list(map(str, line)), env=env, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def installed(name, package):
        run(sys.executable, "-m", "venv", "--without-pip", place / name)
        python = place / name / "bin/python"
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile", package)
        (packages,) = place.glob(f"{name}/lib/*/site-packages")
        files = {
            path.relative_to(packages): path.read_bytes() for path in packages.rglob("*") if path.is_file()
        }
        (packages / "borrowed.pth").write_text(os.path.dirname(np.__path__[0]))
        assert str(packages) in run(python, "-c", "import samestep; print(samestep.__file__)")
        return {path: data for path, data in files.items() if path.name not in ("RECORD", "direct_url.json")}

    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, place / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, place / "clone")
    (place / "clone/conf/local/default.yaml").write_text("private: [must not be shipped")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", place, place / "clone")
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        run("git", "-C", place / "clone", *step.split())
    assert installed("wheel", *place.glob("*.whl")) == installed("git", f"git+file://{place}/clone")
    shutil.rmtree(place / "clone")
    for name, source in {"wheel": ".whl", "git": "git+file://"}.items():
        run(place / name / "bin/samestep-new", birds := tmp_path_factory.mktemp("empty") / "birds")
        assert source in (birds / "pyproject.toml").read_text()

    env["PATH"] = f"{place}/git/bin:{env['PATH']}"
    brief = ("trainer.max_steps=2", "scheduler=none")  # a schedule would not fit two steps, and warn of that
    for devices in (1, 2):
        said = run("samestep-train", *brief, f"trainer.devices={devices}", f"run.dir=outputs/on-{devices}")
        assert "warning" not in said.lower() and "site-packages" not in said  # as a library's warnings begin
        assert (project / f"outputs/on-{devices}/report.html").exists()
    run("samestep-train", "dataset=flowers", "trainer.max_epochs=1", "run.dir=mine")
    assert "accuracy" in run("samestep-eval", "--config-dir", "conf", "checkpoint=mine/checkpoints/best.ckpt")

    os.chdir(birds)
    first = ["run.dir=outputs/first", "resume.keep_every_n_steps=200", "trainer.max_time=0.5"]
    assert subprocess.run(["samestep-train", *first], env=env).returncode == 143
    said = run("bash", "-ec", script_of(birds / "README.md"))
    assert "Resuming" in said and "They part at step 401, in loss" in said and "Classifier(" in said
    assert "warning" not in said.lower()
    assert "1 passed" in run("python", "-m", "pytest")
    assert "Over folds" in run(
        "samestep-train", "sweep=folds", "hydra/launcher=local", "trainer.max_epochs=1"
    )
