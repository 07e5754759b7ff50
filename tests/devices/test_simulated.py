"""What goes wrong only on GPUs, with the GPU's part played by a few lines."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from devices import cases
from harness import Run, assert_identical, in_a_fresh_process, job, on_ranks
from toy import gpus, scripts

from samestep.commands.launch import rank
from samestep.config.build import devices
from samestep.config.build import trainer as building
from samestep.config.build.data import build_datamodule, build_sources, read_data
from samestep.config.build.model import build_model
from samestep.config.build.optimizer import build_optimizer
from samestep.data.workers import _pinnable
from samestep.errors import RunError, UserError
from samestep.resume import machine
from samestep.system import dtensors
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices
from samestep.trainer.trainer import Options


@pytest.mark.slow
def test_no_ddp_wrapper_is_built(train):
    run = train("dataset=toy", "trainer.devices=2", "+callbacks.check._target_=toy.gpus.Unwrapped")
    assert run.result["status"] == "finished"


@pytest.mark.slow
def test_a_turns_gradients_outlive_the_next_replay_of_a_graph():
    in_a_fresh_process(cases.overwritten_gradients_change_nothing)


def test_a_checkpoints_rows_go_to_the_meshs_device_before_they_are_gathered():
    class DTensor:
        device, device_mesh = "cpu", SimpleNamespace(device_type="cuda")

        def detach(self):
            return self

        def to(self, device):
            self.device = device
            return self

        def full_tensor(self):
            return self.device

    assert dtensors.whole(DTensor()) == "cuda"


@pytest.fixture
def fp16(monkeypatch):
    monkeypatch.setattr(building, "trainer_class", cases.with_loss_scale(building.trainer_class))
    return ("dataset=toy", "model._target_=toy.broken.Overflowing", "trainer.max_epochs=3")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["virtual_devices=2"]], ids=str)
def test_fp16_skips_a_few_steps_that_overflow(options, fp16, train, tmp_path, caplog):
    settings = (*fp16, "+model.steps=3", *options)
    stopped = train(*settings, "resume.every_n_steps=1", dir=tmp_path / "run", stop_at="train after 4")
    torch.testing.assert_close(stopped.weights, stopped.checkpoint("previous")["state_dict"], rtol=0, atol=0)
    run = train(*settings)
    assert [line["step"] for line in run.trace if line["loss"] is None] == [2, 3, 4]
    assert "The loss of step 2 is not finite" in caplog.text
    assert_identical(train(*settings, dir=stopped.dir), run)


def test_fp16_does_not_skip_for_ever(fp16, train):
    with pytest.raises(RunError, match=r"The loss is inf at step 12 .* in the 10 steps before"):
        train(*fp16, "+model.steps=11")


def test_without_a_loss_scale_one_overflow_ends_the_run(train):
    with pytest.raises(RunError, match="The loss is inf at step 2"):
        train("dataset=toy", "model._target_=toy.broken.Overflowing", "+model.steps=1")


@pytest.mark.parametrize(("clip", "fused"), [("null", True), ("1", None)])
def test_where_adam_cannot_be_fused_torch_chooses_the_kernel(clip, fused):
    own = job(
        "dataset=toy", "optimizer=adam", "trainer.precision=bf16-mixed", f"trainer.gradient_clip_val={clip}"
    )
    assert build_optimizer(own, build_model(own, {"num_classes": 5})[0]).defaults["fused"] is fused


@pytest.fixture
def cuda(monkeypatch):
    """One GPU, whose attributes a test may change."""
    gpu = SimpleNamespace(capability=(8, 0), chosen=[], set_device=None)
    answers = {
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_80", "sm_100", "compute_120"],
        "get_device_name": "V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu.capability)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: (gpu.set_device or gpu.chosen.append)(index))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return gpu


ON_CUDA = ("dataset=toy", "trainer.accelerator=cuda")


def test_an_old_gpu_or_driver_is_told_which_wheel_to_install(cuda):
    def too_old(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    trainer, cuda.capability = job(*ON_CUDA).settings.trainer, (7, 0)
    with pytest.raises(
        UserError, match=r"V100 is sm_70, and this torch needs sm_75(.|\n)*TORCH_INDEX=\S+/cu126"
    ):
        devices.take(trainer, Ranks())
    cuda.set_device = too_old
    with pytest.raises(UserError, match=r"driver is too old(.|\n)*TORCH_INDEX"):
        devices.take(trainer, Ranks())


def test_a_rank_that_sees_only_its_own_gpu_takes_that(cuda, monkeypatch):
    for name, value in {
        "RANK": 6,
        "WORLD_SIZE": 8,
        "LOCAL_RANK": 2,
        "LOCAL_WORLD_SIZE": 4,
        "GROUP_RANK": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Ranks, "world", lambda: Ranks(6, 8))
    own = job(*ON_CUDA, "trainer.devices=4", "trainer.num_nodes=2")
    devices.take(own.settings.trainer, Ranks(6, 8))
    trainer = building.build_trainer(own, scripts.Quiet(), Options())
    assert cuda.chosen == [0] and trainer.strategy.root_device == torch.device("cuda", 0)
    assert (trainer.global_rank, trainer.local_rank, trainer.world_size) == (6, 2, 8)


def test_nccl_keeps_torchs_timeout(cuda, monkeypatch):
    calls = []
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, timeout, **_: calls.append((backend, timeout))
    )
    monkeypatch.setattr(devices, "require_alike", lambda *_: None)
    rank.set_up(job(*ON_CUDA), Ranks(0, 2))
    assert calls == [("nccl", None)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unlike", "message"),
    [
        ("bf16", "mixed means bf16-mixed on rank 0 and 16-mixed on rank 1"),
        ("nothing", "ranks have the same GPU"),
    ],
)
def test_ranks_that_do_not_go_together_are_refused(unlike, message):
    with pytest.raises(UserError, match=message):
        on_ranks(2, gpus.require_alike, job(*ON_CUDA, "trainer.precision=mixed").settings.trainer, unlike)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_a_setting_of_the_run(tf32):
    assert in_a_fresh_process(gpus.tf32_after_set_up, job("dataset=toy", f"trainer.tf32={tf32}")) == (
        tf32,
        tf32,
    )


def test_an_expanded_tensor_can_be_pinned():
    def pin(tensor):  # as torch does it
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    plain, expanded = [{"a": torch.ones(2, 1).T}], torch.arange(3.0).expand(2, 3)
    with pytest.raises(RuntimeError, match="single memory location"):
        pin(expanded)
    assert torch.equal(pin(_pinnable([{"a": (expanded,)}])[0]["a"][0]), expanded)
    assert _pinnable(plain) is plain


@pytest.mark.slow
def test_a_resume_on_other_hardware_or_libraries_says_so(train, tmp_path, caplog, monkeypatch):
    run = Run(tmp_path / "run")
    train("dataset=toy", dir=run.dir, stop_at="train after 2")
    train("dataset=toy", dir=run.dir, stop_at="train after 3")
    assert "bits may differ" not in caplog.text
    monkeypatch.setattr(machine, "_processor", lambda: "another")
    monkeypatch.setattr(machine.np, "__version__", "9.0")
    train("dataset=toy", dir=run.dir)
    assert all(part in caplog.text for part in ("-> 9.0", "-> another", "bits may differ"))


def test_an_overflow_that_reaches_batchnorms_statistics_ends_the_run(fp16, train):
    with pytest.raises(RunError, match="running_mean is not finite"):
        train("dataset=toy", "model._target_=toy.broken.OverflowingStatistics")


@pytest.mark.slow
def test_a_federated_client_leaves_a_skipped_step_out_of_its_loss(fp16, train):
    meters = pytest.importorskip("federated.meters")
    pytest.importorskip("samestep.federated")
    settings = (*meters.TASK, "federation=fedavg", "federation.clients=2", "federation.rounds=1")
    run = train(*settings, "model._target_=federated.meters.Overflowing")
    assert math.isfinite(float(run.rows[0]["train/loss"]))


@pytest.mark.parametrize("asked", [True, False])
def test_pinning_is_a_setting(asked, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    own = job("dataset=toy", f"loader.pin_memory={asked}")
    module = build_datamodule(own, build_sources(own, read_data(own)), VirtualDevices())
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    module.trainer = SimpleNamespace(
        strategy=strategy, overfit_batches=0, reload_dataloaders_every_n_epochs=0
    )
    assert module.train_dataloader().pin_memory is asked
