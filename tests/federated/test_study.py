import csv
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from federated import meters
from harness import Command, Run, evaluate, job, lines_in

from samestep.config.instantiate import target
from samestep.errors import RunError, Stopped, UserError
from samestep.federated.client import Client
from samestep.federated.study import agreed_settings, settings_of

STUDY = (*meters.TASK, "federation=fedavg", "federation.clients=3", "federation.rounds=3")
BUSY = (*STUDY, "federation=fedprox", "federation.fraction=0.7", "scheduler=cosine", "federation.rounds=4")


def weights(run, client, name="last"):
    return torch.load(run.dir / f"clients/{client}/{name}.ckpt", weights_only=True)["state_dict"]


def reports(run):
    with (run.dir / "clients.csv").open() as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_same_study(run, reference):
    for key in ("status", "step", "metrics", "best", "clients", "weights_sha256"):
        assert run.result[key] == reference.result[key], key
    for client in range(len(run.result["clients"])):
        for name in ("last", "best"):
            assert_same(weights(run, client, name), weights(reference, client, name))
    assert (run.rows, run.trace, reports(run)) == (reference.rows, reference.trace, reports(reference))


@pytest.fixture
def messages(monkeypatch):
    """Every request and its reply. After `stop_after` of them, the process gets SIGTERM."""

    class Messages(list):
        stop_after = None

        def of(self, action):
            return [(request, reply) for request, reply in self if request.info["do"] == action]

    seen, handle = Messages(), Client.handle

    def recording(client, request):
        seen.append((request, handle(client, request)))
        if len(seen) == seen.stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        return seen[-1][1]

    monkeypatch.setattr(Client, "handle", recording)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        ("scheduler=multistep",),
        (
            "scheduler=cosine",
            "scheduler.interval=step",
            "trainer.accumulate_grad_batches=2",
            "trainer.precision=64",
        ),
        ("optimizer=sgd", "trainer.gradient_clip_val=0.5", "trainer.limit_train_batches=3"),
        ("trainer.max_steps=17",),
        ("+callbacks.noise._target_=federated.meters.Noise",),
    ],
)
def test_one_client_that_keeps_its_optimiser_equals_central_training(recipe, train):
    central = train(*meters.TASK, *recipe, "trainer.max_epochs=6")
    study = (*STUDY, *recipe, "federation.clients=1", "federation.local_epochs=2")
    assert_same(weights(train(*study), 0), central.weights)
    assert train(*study).result["weights_sha256"] == central.result["weights_sha256"]
    assert (
        train(*study, "federation.reset_optimizer=true").result["weights_sha256"]
        != central.result["weights_sha256"]
    )


@pytest.mark.slow
def test_fedprox_at_mu_0_is_fedavg(train):
    fedavg = train(*STUDY)
    assert_same_study(train(*STUDY, "federation=fedprox", "federation.mu=0", "resume=never"), fedavg)
    assert train(*STUDY, "federation=fedprox").result["weights_sha256"] != fedavg.result["weights_sha256"]


def test_fedprox_adds_half_mu_times_the_squared_distance_of_shared_weights(train):
    plain = (
        "optimizer=sgd",
        "optimizer.momentum=0",
        "+model.dropout=0",
        "loader.batch_size=22",
        "trainer.precision=64",
    )
    run = train(
        *STUDY,
        *plain,
        "federation=fedprox",
        "federation.mu=3",
        "federation.clients=1",
        "federation.rounds=1",
        "federation.local_epochs=4",
    )
    start = train(*meters.TASK, *plain, "optimizer.lr=0", "trainer.max_epochs=1").weights
    model = meters.Offsets(7, 8, dropout=0).double()
    model.load_state_dict(start)
    batch = {
        name: value.double()
        for name, value in meters.read(22, 9, 7, 0, None, None).train.load_batch(range(22), None).items()
    }
    for _ in range(4):
        gradients = torch.autograd.grad(model.errors(batch).mean(), list(model.parameters()))
        for (name, value), gradient in zip(model.named_parameters(), gradients, strict=True):
            value.data -= 0.05 * (gradient + (name != "offsets") * 3 * (value.data - start[name]))
    torch.testing.assert_close(weights(run, 0), model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_the_average_is_weighted_by_samples(train, messages):
    run = train(*STUDY, "trainer.precision=64")
    replies = [reply for _, reply in messages.of("train")[-3:]]
    assert [reply.info["samples"] for reply in replies] == [22 * 3, 22 * 2, 22 * 2]
    for name, value in run.weights.items():
        expected = np.average([reply.tensors[name].numpy() for reply in replies], axis=0, weights=[3, 2, 2])
        np.testing.assert_allclose(value, expected, rtol=0, atol=1e-15)
        assert_same(weights(run, 2)[name], value)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["fedavg", "fedprox", "local"])
def test_nothing_private_is_in_any_message(option, train, messages):
    run = train(*STUDY, f"federation={option}")
    shared = (
        set()
        if option == "local"
        else {f"body.{layer}.{kind}" for layer in "03" for kind in ("weight", "bias")}
    )
    tensors = [
        (name, value) for pair in messages for message in pair for name, value in message.tensors.items()
    ]
    assert {name for name, _ in tensors} == shared | {"squared", "count"}
    assert all(len(value) == 1 for name, value in tensors if name not in shared)  # sums, never samples
    sent = {number for _, value in tensors for number in value.flatten().tolist()}
    assert not sent & {number for client in range(3) for number in weights(run, client)["offsets"].tolist()}
    assert "mean" not in str([message.info for pair in messages for message in pair])
    assert set(run.weights) == shared and run.result["notes"] == {"unit": "kWh"}


def test_local_clients_train_as_if_each_were_alone(train, tmp_path):
    (tmp_path / "own").write_text("m5 m6")
    alone = train(*meters.TASK, f"dataset.path={tmp_path / 'own'}", "trainer.max_epochs=3")
    assert_same(weights(train(*STUDY, "federation=local"), 2), alone.weights)


@pytest.mark.slow
def test_clients_with_their_own_files(train, tmp_path):
    for name, members in {"a": "m0 m1 m2", "b": "m3 m4", "c": "m5 m6"}.items():
        (tmp_path / name).write_text(members)
    files = f"federation.files=[{','.join(str(tmp_path / name) for name in 'abc')}]"
    run = train(*STUDY, files)
    assert_same_study(run, train(*STUDY, "resume=never"))
    (tmp_path / "b").write_text("m3 m9")
    with pytest.raises(UserError, match="other settings or data"):
        train(*STUDY, files, dir=run.dir)


@pytest.mark.slow
def test_metrics_are_pooled_and_validation_alone_chooses_the_round(train):
    run = train(*STUDY, "federation.rounds=5", "optimizer.lr=0.8")
    scores = [float(row["val/rmse"]) for row in run.rows]
    assert run.result["best"]["step"] == np.argmin(scores) + 1 < 5
    errors, whole = [], meters.read(22, 9, 7, 0, None, None)
    for client, places in enumerate([[0, 1, 2], [3, 4], [5, 6]]):
        model = meters.Offsets(len(places), 8).eval()
        model.load_state_dict(weights(run, client, "best"))
        errors.append(
            model.errors(whole.train.subset(places).test.load_batch(range(7), None)).detach().double()
        )
    by_client = [own.mean().sqrt().item() for own in errors]
    assert run.result["metrics"]["test/rmse"] == pytest.approx(torch.cat(errors, 1).mean().sqrt().item())
    assert [client["metrics"]["test/rmse"] for client in run.result["clients"]] == pytest.approx(by_client)
    assert run.result["metrics"]["test/worst_client_rmse"] == pytest.approx(max(by_client))
    assert run.result["worst_client"]["test"] == np.argmax(by_client)

    first_worse = next(step for step in range(1, 5) if scores[step] >= min(scores[:step]))
    assert (
        train(*STUDY, "federation.rounds=5", "optimizer.lr=0.8", "best.patience=1").result["step"]
        == first_worse + 1
    )


@pytest.mark.slow
def test_a_client_reports_the_losses_of_its_own_weights(train):
    central = train(*meters.TASK, "trainer.max_epochs=1", "trainer.precision=64")
    (report,) = reports(train(*STUDY, "federation.clients=1", "federation.rounds=1", "trainer.precision=64"))
    losses, rows = zip(
        *((line["loss"], len(line["samples"]["train"])) for line in central.trace), strict=True
    )
    expected = {f"{split}_loss": central.result["metrics"][f"{split}/mse"] for split in ("val", "test")}
    expected |= {"round": 1, "client": 0, "samples": 22 * 7, "train_loss": np.average(losses, weights=rows)}
    assert report == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_the_schedule_follows_the_round_whoever_takes_part(train):
    run = train(*BUSY)
    assert [float(row["lr"]) for row in run.rows] == pytest.approx(
        0.025 * (1 + np.cos(np.arange(4) * np.pi / 4))
    )
    chosen = [tuple(line["samples"]["clients"]) for line in run.trace]
    assert {len(clients) for clients in chosen} == {2} and len(set(chosen)) > 1


@pytest.mark.slow
def test_any_device_count_gives_the_same_study(train):
    reference = train(*BUSY)
    for devices in (2, 4):
        assert_same_study(train(*BUSY, f"trainer.devices={devices}", "resume=never"), reference)


@pytest.mark.slow
def test_a_stop_after_any_message_changes_nothing(train, messages, tmp_path):
    settings = (*BUSY, "federation.rounds=2")
    reference = train(*settings)
    for cut in range(4, len(messages) - len(messages.of("keep"))):
        messages.clear()
        messages.stop_after = cut
        with pytest.raises(Stopped):
            train(*settings, dir=tmp_path / str(cut))
        assert Run(tmp_path / str(cut)).result["status"] == "interrupted"
        assert_same_study(train(*settings, dir=tmp_path / str(cut)), reference)


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_and_rounds_may_be_raised(train, tmp_path):
    run = train(*STUDY, "federation.rounds=4", dir=tmp_path / "run")
    run.path("last").write_bytes(b"damaged")
    assert_same_study(train(*STUDY, "federation.rounds=7", dir=run.dir), train(*STUDY, "federation.rounds=7"))
    assert len(list(run.dir.glob("clients/0/round-*"))) <= 5


@pytest.mark.slow
def test_a_killed_study_resumes_by_the_same_command(train, tmp_path):
    settings, run = (*BUSY, "federation.rounds=30"), Run(tmp_path / "run")
    for rounds, devices, number in ((2, 2, signal.SIGKILL), (6, 1, signal.SIGKILL), (10, 3, signal.SIGTERM)):
        command = Command(*settings, f"run.dir={run.dir}", f"trainer.devices={devices}")
        command.until(lambda rounds=rounds: lines_in(run.dir / "trace.jsonl") >= rounds)
        os.kill(command.ranks()[-1].pid, number)
        killed = 1 if devices > 1 else -signal.SIGKILL  # on one device the rank is the command itself
        assert command.wait(linger=5) == (143 if number == signal.SIGTERM else killed), command.output
    assert_same_study(train(*settings, dir=run.dir), train(*settings))


@pytest.mark.slow
def test_a_failed_client_fails_the_round_unless_a_quorum_is_set(train, tmp_path, monkeypatch, messages):
    reference, run = train(*STUDY), train(*STUDY, "federation.rounds=1", dir=tmp_path / "run")
    with monkeypatch.context() as broken:
        broken.setenv("METERS_BROKEN", "m3")
        with pytest.raises(RunError, match="Client 1 failed in round 2"):
            train(*STUDY, dir=run.dir)
        assert (run.result["status"], run.result["step"]) == ("failed", 1)
        with pytest.raises(RunError, match="Client 1 failed"):
            train(*STUDY, "federation.quorum=3", dir=run.dir)
        partial = train(*STUDY, "federation.quorum=2", "resume=never")
    assert [line["samples"]["clients"] for line in partial.trace] == [[0, 2]] * 3
    answers = [reply.tensors["body.3.bias"].item() for _, reply in messages.of("train")[-2:]]
    assert partial.weights["body.3.bias"].item() == pytest.approx(np.average(answers, weights=[3, 2]))
    assert_same_study(train(*STUDY, dir=run.dir), reference)


@pytest.mark.slow
def test_init_from_gives_shared_weights_only(train):
    source = train(*meters.TASK)
    run = train(*STUDY, "federation.clients=1", "optimizer.lr=0", f"init_from={source.path('last')}")
    assert_same(run.weights, {name: value for name, value in source.weights.items() if name != "offsets"})
    assert not torch.equal(weights(run, 0)["offsets"], source.weights["offsets"])


@pytest.mark.slow
def test_the_servers_checkpoint_points_to_the_clients(train):
    with pytest.raises(UserError, match=r"clients/0/best\.ckpt"):
        evaluate(f"checkpoint={train(*STUDY).path()}")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("federation.clients=8", "more than the 7"),
        ("federation.rounds=0", "federation.rounds=0"),
        ("federation.fraction=1.5", "federation.fraction"),
        ("federation.quorum=4", "more than a round's 3"),
        ("federation.partition=graph", "federation.partition_file"),
        ("federation.files=[a,b]", "federation.clients=3.*has 2"),
        ("+federation.epochs=2", "federation.epochs is not a setting"),
        ("best.split=test", "best.split=test"),
        ("dataset.val=0", "no val split"),
        ("scheduler=plateau", "does not follow the round"),
        ("model._target_=toy.Net", "cannot be federated"),
        ("model._target_=federated.meters.AllShared", "'offsets'.*private"),
        ("federation.flower.address=127.0.0.1:8000", "TLS needs|needs Flower"),
    ],
)
def test_mistakes_are_told_before_training(mistake, message, train, messages):
    with pytest.raises(UserError, match=message):
        train(*STUDY, mistake)
    assert not messages.of("train")
    assert not list(Path(os.environ["SAMESTEP_OUTPUTS"]).glob("*/checkpoints"))


def test_a_model_must_say_what_is_private(train, monkeypatch):
    monkeypatch.delattr(target("model", job(*STUDY).cfg["model"]), "private")
    with pytest.raises(UserError, match="does not say which tensors"):
        train(*STUDY)


def test_a_client_that_has_changed_since_its_introduction_refuses(train, monkeypatch):
    describe = Client.describe

    def then_change(client, request):
        reply = describe(client, request)
        client.introduction["digest"] = "as after a restart with other data"
        return reply

    monkeypatch.setattr(Client, "describe", then_change)
    with pytest.raises(RunError, match="changed since the study began"):
        train(*STUDY)


@pytest.mark.parametrize("change", ["federation.clients=2", "++dataset.split=[1,0,0]", "optimizer.lr=9"])
def test_sites_must_agree_on(change):
    def terms(*overrides):
        return agreed_settings(job(*overrides), settings_of(job(*overrides)))

    assert terms(*STUDY, change) != terms(*STUDY) == terms(*STUDY, "++dataset.decimal=comma")


@pytest.mark.slow
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("side_file", ["run.json", "result.json"])
def test_a_clients_damaged_file_costs_one_round(damage, side_file, train, tmp_path, caplog):
    run = train(*STUDY, "federation.rounds=2", dir=tmp_path / "run")
    damage(run.dir / "clients/1/round-2.ckpt")
    damage(run.dir / side_file)
    assert_same_study(train(*STUDY, dir=run.dir), train(*STUDY))
    assert "Client 1 has lost" in caplog.text and "previous.ckpt after round 1" in caplog.text
