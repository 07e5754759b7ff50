"""The shipped configs against IRRA's published recipe."""

import json

import harness
import pytest
import torch

from samestep.config.build.model import build_model
from samestep.config.build.optimizer import build_optimizer, build_schedule


@pytest.fixture(scope="module")
def irra():
    job = harness.job("dataset=cuhkpedes", "optimizer.fused=false")
    with torch.device("meta"):
        model, _ = build_model(job, {"num_identities": 11_003})
    return job, model


def test_size_and_settings(irra):
    job, model = irra
    assert sum(parameter.numel() for parameter in model.parameters()) == 194_535_419
    optimizer = build_optimizer(job, model)
    assert type(optimizer) is torch.optim.Adam
    assert {(group["eps"], *group["betas"]) for group in optimizer.param_groups} == {(1e-3, 0.9, 0.999)}
    assert (job.settings.loader.batch_size, job.settings.best.split) == (64, "val")


def test_every_tensor_has_irras_shape_rate_and_decay(irra, shared):
    job, model = irra
    layout = json.loads((shared / "reference" / "irra_checkpoint_layout.json").read_text())
    groups = {p: group for group in build_optimizer(job, model).param_groups for p in group["params"]}
    assert model.state_dict().keys() == layout.keys()
    for name, parameter in model.named_parameters():
        assert list(parameter.shape) == layout[name]["shape"], name
        for key in ("lr", "weight_decay"):
            assert groups[parameter][key] == pytest.approx(layout[name][key], rel=1e-12, abs=0), name


def test_the_schedule_is_irras(irra, reference):
    job, model = irra
    optimizer = build_optimizer(job, model)
    schedule, rates = build_schedule(job, optimizer, steps_per_epoch=1065), []
    assert schedule["interval"] == "epoch"
    for _ in range(job.settings.trainer.max_epochs):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule["scheduler"].step()
    assert rates == pytest.approx(reference["lr_by_epoch"][:60], rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "name", sorted(p.stem for p in (harness.ROOT / "conf/experiment").glob("ablation_*"))
)
def test_an_ablation_has_the_losses_in_its_name_on_any_set(name):
    cfg = harness.job(f"experiment={name}", "dataset=icfgpedes").cfg
    on = {loss for loss, weight in cfg["model"]["losses"].items() if weight}
    assert on == set(name.split("_")[1:])
    assert cfg["model"]["align_masked_text"] == ("mlm" in on)
    assert (cfg["dataset"]["layout"], cfg["best"]["split"]) == ("icfgpedes", None)
