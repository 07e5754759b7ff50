"""What `Stream.split` holds out."""

import gzip
import io
import tarfile

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from toy import Events, scripts

import samestep
from samestep.streams import blocks
from samestep.system import earlier_defaults


def test_class_sorted_tars_validate_on_every_class(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SPREAD_BYTES", 0)  # as if they were large
    for label in range(40):
        with tarfile.open(tmp_path / f"{label:02}.tar", "w") as archive:
            for number in range(200):
                member = tarfile.TarInfo(f"{label}-{number}.cls")
                member.size = 2
                archive.addfile(member, io.BytesIO(b"%02d" % label))
    train, val = (list(part) for part in samestep.Stream(tmp_path).split(0.01))
    assert len({record["cls"] for record in val}) == 40 and 60 <= len(val) <= 100
    assert len({record["__key__"] for record in train + val}) == len(train + val) == 8000


def articles(folder, files, packed=False):
    """200 of them, each with 40 lines that name it."""
    for file in range(files):
        own = range(200 // files * file, 200 // files * (file + 1))
        text = "".join(f"{article} has a line {line}\n" for article in own for line in range(40)).encode()
        (folder / f"{file}.txt{'.gz' if packed else ''}").write_bytes(gzip.compress(text) if packed else text)
    return samestep.Stream(folder, "passages", passage_bytes=100)


@pytest.mark.parametrize(("files", "packed"), [(1, False), (1, True), (4, False), (200, False), (200, True)])
def test_running_text_is_cut_in_one_place(files, packed, tmp_path):
    train, val = (
        [line for record in part for line in record["text"].splitlines()]
        for part in articles(tmp_path, files, packed).split(0.1)
    )
    assert len(set(train + val)) == len(train + val) == 8000 and 700 <= len(val) <= 900
    assert len({line.split()[0] for line in train} & {line.split()[0] for line in val}) <= 1


def test_a_script_that_was_split_the_earlier_way_goes_on_so(tmp_path):
    (tmp_path / "text").mkdir()

    def fit(folder, is_earlier, stop_at=None):
        pl.seed_everything(0, verbose=False)
        with earlier_defaults.applied(is_earlier):
            train, _ = articles(tmp_path / "text", 1).split(0.5)
        samples = train.map(lambda record: scripts.points(200)[int(record["text"].split()[0])])
        model = scripts.Quiet()
        trainer = scripts.trainer_for(model, [Events(stop_at)], max_steps=6, limit_val_batches=0)
        samestep.fit(trainer, model, DataLoader(samples, 4), folder=tmp_path / folder)
        return model.state_dict()

    with pytest.raises(SystemExit):
        fit("run", is_earlier=True, stop_at="train after 3")
    torch.testing.assert_close(fit("run", is_earlier=False), fit("whole", is_earlier=True), rtol=0, atol=0)
