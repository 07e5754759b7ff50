"""File code as strangers write it gives the same answers within the block as outside, and changes no real file."""

import bz2
import glob
import json
import logging
import lzma
import os
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path
from shutil import rmtree

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import torch as safetensors

from samestep.system.redirection import throwing_writes_away, writing_to


def updating():
    with open("log.txt", "r+") as file:
        first = file.read(3)
        file.seek(0)
        file.write("ONE")
    return first


def appending():
    for line in ("two\n", "three\n"):
        with open("log.txt", "a") as file:
            file.write(line)
    with open("log.txt", "a+") as file:
        file.seek(0)
        return file.read()


def copying():
    shutil.copy("log.txt", "old")
    shutil.copy2("old/a.txt", "log.txt")
    shutil.copyfile("log.txt", "third.txt")
    return os.stat("log.txt").st_mtime


def copying_a_tree():
    Path("old/new.txt").write_text("new")
    os.symlink("a.txt", "old/latest")
    shutil.copytree("old", "backup", symlinks=True)
    shutil.copytree("old/deep", "old", dirs_exist_ok=True)


def replacing_a_tree():
    Path("old/deep/new.txt").write_text("new")
    rmtree("old")
    was_gone = not os.path.exists("old") and not os.path.exists("old/deep/b.txt")
    os.makedirs("old/deep")
    Path("old/c.txt").write_text("c")
    return was_gone


def moving():
    os.rename("log.txt", "log.1.txt")
    shutil.move("old", "older")
    Path("older/a.txt").replace("older/deep/b.txt")
    return os.path.exists("log.txt"), os.path.isdir("old")


def writing_atomically():
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "w") as file:
        json.dump({"epoch": 1}, file)
    os.replace(name, "log.txt")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.mkdir(f"{folder}/made")
        Path(folder, "made/c.txt").write_text("c")
        os.rename(f"{folder}/made", "made")
    return json.loads(Path("log.txt").read_text())


def using_temporary_files():
    with tempfile.NamedTemporaryFile(suffix=".png") as file, tempfile.TemporaryFile() as unnamed:
        Image.new("L", (2, 3)).save(file.name)
        unnamed.write(file.read())
        seen_by_another_program = subprocess.check_output(["cat", file.name])
        return unnamed.tell(), seen_by_another_program


def saving_arrays():
    os.makedirs("out/1", exist_ok=True)
    np.save("out/1/a", np.arange(3))
    np.savez("out/1/b", b=np.ones(2))
    np.savetxt("out/c.txt", np.ones(2))
    np.load("out/1/a.npy", mmap_mode="r+")[0] = 7
    torch.save(torch.ones(2), Path("out/d.pt"))
    safetensors.save_file({"e": torch.ones(2)}, "out/e.safetensors")
    Image.new("L", (2, 3)).save("out/f.png")
    with Image.open("out/f.png") as picture:
        found = [np.load("out/1/a.npy"), np.loadtxt("out/c.txt"), torch.load("out/d.pt"), np.array(picture)]
    found.append(safetensors.load_file("out/e.safetensors")["e"])
    os.remove("out/1/b.npz")  # it holds the time
    return [each.tolist() for each in found]


def using_libraries():
    pd.DataFrame({"a": [1, 2]}).to_csv("log.txt", index=False)
    for module in (bz2, lzma):
        with module.open(f"old/{module.__name__}", "wt") as file:
            file.write("packed")
    handler = logging.FileHandler("old/a.txt")
    handler.emit(logging.makeLogRecord({"msg": "logged"}))
    handler.close()
    return pd.read_csv("log.txt").to_dict()


def changing_modes():
    os.chmod("log.txt", 0o600)
    os.utime("log.txt", (5, 5))
    os.truncate("old/a.txt", 0)
    Path("done").touch()
    Path("old/deep/b.txt").touch()
    return os.path.getmtime("log.txt"), os.access("done", os.W_OK), Path("done").stat().st_size


def keeping_the_latest():
    for epoch in range(3):
        Path(f"old/{epoch}.txt").write_text(str(epoch))
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(f"old/{epoch}.txt")
    for name in sorted(glob.glob("old/*.txt"))[::3]:
        os.remove(name)
    return Path("latest").read_text(), sorted(os.listdir("old"))


def writing_through_links():
    os.symlink(os.path.abspath("old"), "soft")
    Path("soft/a.txt").write_text("changed")
    Path("link").write_text("changed too")
    os.link("old/deep/b.txt", "hard")
    os.symlink("old/deep", "next")
    os.replace("next", "soft")
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath("old"), f"{folder}/old")
        Path(folder, "old/c.txt").write_text("c")


def archiving():
    Path("old/new.txt").write_text("new")
    shutil.unpack_archive(shutil.make_archive("all", "zip", "old"), "unzipped")
    with zipfile.ZipFile("all.zip", "a") as archive:
        archive.write("log.txt")
        names = sorted(archive.namelist())
    with tarfile.open("all.tar", "w") as archive:
        archive.add("old")
    with tarfile.open("all.tar") as archive:
        archive.extractall("untarred", filter="data")
    for name in ("all.zip", "all.tar"):
        os.unlink(name)
    return names


def making_mistakes():
    Path("new.txt").write_text("new")
    os.remove("log.txt")
    errors = []
    for mistake in (
        lambda: Path("log.txt").read_text(),
        lambda: Path("missing/a.txt").write_text(""),
        lambda: Path("missing.txt").open("r+"),  # noqa: SIM115
        lambda: Path("new.txt").touch(exist_ok=False),
        lambda: Path("old").write_text(""),
        lambda: os.rmdir("old"),
    ):
        with pytest.raises(OSError) as caught:
            mistake()
        errors.append(caught.value.errno)
    return errors


HOOKS = [updating, appending, copying, copying_a_tree, replacing_a_tree, moving, writing_atomically]
HOOKS += [using_temporary_files, saving_arrays, changing_modes, keeping_the_latest, writing_through_links]
HOOKS += [using_libraries, archiving, making_mistakes]


def enter(folder, monkeypatch):
    (folder / "old/deep").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for name, text in {"log.txt": "one\n", "old/a.txt": "a", "old/deep/b.txt": "b"}.items():
        Path(name).write_text(text)
        os.utime(name, (10**9, 10**9))
    os.symlink("log.txt", "link")


def contents():
    return {
        str(path): path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in Path().rglob("*")
    }


def real_files():
    files = [path for path in Path().rglob("*") if not path.is_dir()]
    return {path: (path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("hook", HOOKS)
def test_file_code_works_as_ever_and_changes_no_real_file(hook, tmp_path, monkeypatch):
    enter(tmp_path / "in earnest", monkeypatch)
    expected = hook(), contents()
    enter(tmp_path / "redirected", monkeypatch)
    before = real_files()
    with throwing_writes_away():
        assert (hook(), contents()) == expected
    assert real_files() == before


@pytest.mark.parametrize("inner", ["written", "another"])
@pytest.mark.parametrize("hook", HOOKS)
def test_so_it_does_in_a_block_within_another(hook, inner, tmp_path, monkeypatch):
    enter(tmp_path / "in earnest", monkeypatch)
    expected = hook(), contents()
    enter(tmp_path / "redirected", monkeypatch)
    before = real_files()
    with writing_to(tmp_path / "written"), writing_to(tmp_path / inner):
        assert (hook(), contents()) == expected
    assert real_files() == before


def test_a_hook_may_make_and_delete_again_what_its_first_call_did(tmp_path, monkeypatch):
    def hook():
        shutil.copytree("old", "epoch 1")
        with open("epoch 1/done", "x") as file:
            file.write("yes")
        os.remove("link")
        os.rename("log.txt", "epoch 1/log.txt")

    enter(tmp_path, monkeypatch)
    hook()
    expected, before = contents(), real_files()
    with throwing_writes_away():
        hook()
        assert contents() == expected
    assert real_files() == before
