"""Image batches, captions, a search, an IRRA step and ranking, each against the usual way of doing it.

Everything runs on one thread and is timed in CPU seconds. Each pair is first checked to do the same work.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import jobs
import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from measure import Row, race
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms

from samestep.config.build.model import build_model
from samestep.system.devices.rows import Rows
from samestep.tasks.retrieval import losses, metrics
from samestep.tasks.retrieval.data import TrainingPairs, read
from samestep.tasks.retrieval.images import Images
from samestep.tasks.retrieval.model import Retriever
from samestep.tasks.retrieval.pedestrians import draw_set
from samestep.tasks.retrieval.search import embed_gallery
from samestep.tasks.retrieval.text import tokenize
from samestep.tasks.retrieval.transforms import MEAN, STD, normalize

SIZE = (384, 128)
BATCH, BATCHES = 64, 8
STEP_BATCH = 8


def rows() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            draw_set(folder, [500, 0, 0])
            cached = read(scratch, image_size=SIZE, cache=str(folder / "cache")).train
            cached.prepare_data()
            yield from image_batches(cached, read(scratch, image_size=SIZE).train, folder)
            yield captions(cached.captions)
            yield search(cached, folder)
            yield irra_step(cached)
        yield from ranking()
    finally:
        torch.set_num_threads(threads)


def load(pairs: TrainingPairs, indices: np.ndarray) -> dict[str, Tensor]:
    return pairs.load_batch(indices, Rows((int(indices[0]),), 0, len(indices), len(indices)))


def image_batches(cached: TrainingPairs, uncached: TrainingPairs, folder: Path) -> Iterator[Row]:
    """Ours also masks the captions, which the baselines are spared."""
    plan = np.random.default_rng(0).permutation(len(cached))[: BATCH * BATCHES].reshape(BATCHES, BATCH)
    files = [cached.describe(index) for index in range(len(cached))]
    shift = [transforms.RandomHorizontalFlip(), transforms.Pad(10), transforms.RandomCrop(SIZE)]
    finish = [transforms.Normalize(MEAN, STD), transforms.RandomErasing(scale=(0.02, 0.4), value=MEAN)]
    recipe = transforms.Compose([transforms.Resize(SIZE), *shift, transforms.ToTensor(), *finish])
    loaders: dict[str, Callable[[np.ndarray], Tensor]] = {
        "torchvision": lambda batch: torch.stack(
            [recipe(Image.open(files[i]).convert("RGB")) for i in batch]
        ),
        "normalised": lambda batch: normalize(load(cached, batch)["images"], torch.float32),
        "handed over": lambda batch: load(cached, batch)["images"],
        "uncached": lambda batch: normalize(load(uncached, batch)["images"], torch.float32),
    }
    if find_spec("litdata"):
        stream = litdata_stream(cached, folder / "litdata")
        on_tensors = transforms.Compose([*shift, transforms.ConvertImageDtype(torch.float32), *finish])
        images = cached.image_of.tolist()
        loaders["litdata"] = lambda batch: torch.stack([on_tensors(stream[images[i]]) for i in batch])

    # The draws differ, so compare what they do to the same images: each channel's mean and spread.
    def moments(name: str) -> Tensor:
        per_batch = [torch.stack(torch.std_mean(loaders[name](batch), dim=(0, 2, 3))) for batch in plan]
        return torch.stack(per_batch).mean(dim=0)

    torch.manual_seed(0)
    expected = moments("torchvision")
    for name in loaders.keys() - {"torchvision", "handed over"}:
        torch.testing.assert_close(moments(name), expected, rtol=0, atol=0.03)

    def epoch(loader: Callable[[np.ndarray], Tensor]) -> Callable[[], object]:
        return lambda: [len(loader(batch)) for batch in plan]

    times = race(*map(epoch, loaders.values()), clock=time.process_time)
    cost = {name: 1e3 * seconds / plan.size for name, seconds in zip(loaders, times, strict=True)}
    unit, usual = "CPU ms/image", cost["torchvision"]
    yield Row("image batches, normalised on the CPU", cost["normalised"], usual, 1 / 10, unit)
    yield Row("image batches, up to the hand-over", cost["handed over"], usual, 1 / 25, unit)
    yield Row("image batches, cache off", cost["uncached"], usual, 1 / 3.5, unit)
    if "litdata" in cost:
        yield Row("image batches, against litdata", cost["normalised"], cost["litdata"], 1, unit)


def litdata_stream(pairs: TrainingPairs, folder: Path) -> torch.utils.data.Dataset[Tensor]:
    """litdata at its best: it too is given images that are already decoded and resized."""
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    folder.mkdir()
    writer = Cache(str(folder), chunk_bytes="64MB")
    for index in range(len(pairs.images)):
        writer[index] = torch.tensor(pairs.images[index])
    writer.done()
    writer.merge()
    return StreamingDataset(str(folder))


def captions(texts: list[str]) -> Row:
    usual, tokens = open_clip.SimpleTokenizer(), tokenize(texts)
    assert np.array_equal(tokens, usual(texts)[:, : tokens.shape[1]])
    times = race(lambda: tokenize(texts), lambda: usual(texts), clock=time.process_time)
    return Row(f"tokenising {len(texts):,} captions, against open_clip's batch call", *times, 1, "CPU s")


def search(pairs: TrainingPairs, folder: Path) -> Row:
    """With the tiny model, so that the images' way to it shows. Ours also saves the features."""
    model = build_model(jobs.job("model=tiny"), {"num_identities": 1})[0].eval()
    recipe = transforms.Compose([transforms.Resize(model.image_size), transforms.PILToTensor()])
    files = [pairs.images.file(index) for index in range(len(pairs.images))]

    def collate(batch: list[Path]) -> Tensor:
        return torch.stack([recipe(Image.open(file).convert("RGB")) for file in batch])

    def ours() -> np.ndarray:
        images = Images(pairs.images.folder, pairs.images.paths, model.image_size, cache=None)
        return embed_gallery(model, images, Path(tempfile.mkdtemp(dir=folder)))[0]

    @torch.inference_mode()
    def usual() -> np.ndarray:
        return np.concatenate(list(map(model.embed_images, DataLoader(files, BATCH, collate_fn=collate))))

    np.testing.assert_allclose(ours(), usual(), atol=0.01)
    times = race(ours, usual, clock=time.process_time)
    return Row(f"encoding a gallery of {len(files):,} images, against a DataLoader", *times, 1.1, "CPU s")


def usual_loss(model: Retriever, batch: dict[str, Tensor]) -> Tensor:
    """IRRA's forward pass on the same modules: two text passes, and the MLM head at all 77 positions."""
    padding = (0, 77 - batch["tokens"].shape[1])
    masked, labels = (
        F.pad(batch["masked_tokens"], padding),
        F.pad(batch["tokens"] * batch["to_guess"], padding),
    )
    image_tokens, identity = model.image_tokens(batch["images"]), batch["identity"]
    image = image_tokens[:, 0]
    text = model.base_model.text_tokens(masked)[torch.arange(len(masked)), masked.argmax(dim=1)]
    keys, queries = model.ln_pre_i(image_tokens), model.ln_pre_t(model.base_model.text_tokens(masked))
    fused = model.cross_modal_transformer(model.cross_attn(queries, keys, keys, need_weights=False)[0])
    logits = model.mlm_head(model.ln_post(fused))
    return (
        losses.sdm(image, text, identity, 0.02)
        + sum(F.cross_entropy(model.classifier(features), identity) for features in (image, text)) / 2
        + F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)
    )


def irra_step(pairs: TrainingPairs) -> Row:
    """Forward, backward and Adam. A CPU needs a small batch, which raises Adam's share on both sides."""
    torch.manual_seed(0)
    model = Retriever(11_003, {"sdm": 1, "id": 1, "mlm": 1}, align_masked_text=True)
    optimizer = torch.optim.Adam(model.parameter_groups(1e-5, 4e-5), eps=1e-3, fused=True)
    batch = load(pairs, np.arange(STEP_BATCH) * 5)
    with torch.no_grad():
        torch.testing.assert_close(model.loss(batch)["loss"], usual_loss(model, batch))

    def step(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    ours, usual = race(
        lambda: step(model.loss(batch)["loss"]),
        lambda: step(usual_loss(model, batch)),
        rounds=3,
        clock=time.process_time,
    )
    return Row(f"full-size IRRA step, {STEP_BATCH} pairs", ours, usual, 1 / 1.2, "CPU s")


def usual_ranking(
    queries: np.ndarray, gallery: np.ndarray, sought: np.ndarray, identities: np.ndarray
) -> list[float]:
    """Sort each query's whole gallery, in chunks. The scores come from the same product as ours."""
    labels, results = torch.from_numpy(identities), []
    places = torch.arange(1, len(gallery) + 1)
    step = metrics.SCORES_AT_ONCE // len(gallery)
    for start in range(0, len(queries), step):
        order = torch.from_numpy(queries[start : start + step] @ gallery.T).argsort(
            descending=True, stable=True
        )
        hits = labels[order] == torch.from_numpy(sought[start : start + step, None])
        count = hits.sum(dim=1)
        average_precision = (hits.cumsum(dim=1) / places * hits).sum(dim=1) / count
        recalls = [hits[:, :k].any(dim=1) for k in (1, 5, 10)]
        results.append(torch.stack([*recalls, average_precision, count / (hits * places).amax(dim=1)]))
    return (100 * torch.cat(results, dim=1).double().mean(dim=1)).tolist()


def ranking(size: int = 19_848) -> Iterator[Row]:
    """ICFG-PEDES's test split: 1,000 people, with features about as good as a trained model's."""
    rng = np.random.default_rng(0)
    identities = np.sort(rng.integers(1000, size=size))
    centres = rng.standard_normal((1000, 512), np.float32)[identities]
    noisy = centres + 2.7 * rng.standard_normal((2, size, 512), np.float32)
    queries, gallery = noisy / np.linalg.norm(noisy, axis=-1, keepdims=True)

    def rank(chosen: slice) -> list[float]:
        scores = metrics.similarities(queries[chosen], gallery)
        return [
            values.mean() for values in metrics.score_queries(scores, identities[chosen], identities).values()
        ]

    tracemalloc.start()
    rank(slice(None))
    peak = tracemalloc.get_traced_memory()[1] + queries.nbytes + gallery.nbytes
    tracemalloc.stop()
    expected = rank(timed := slice(size // 6))
    ours, usual = race(
        lambda: rank(timed),
        lambda: np.testing.assert_allclose(
            usual_ranking(queries[timed], gallery, identities[timed], identities), expected, rtol=1e-5
        ),
        rounds=3,
        clock=time.process_time,
    )
    yield Row(f"ranking {size:,} images for {size // 6:,} queries", ours, usual, 1 / 4, "CPU s")
    yield Row(f"peak memory of ranking {size:,} x {size:,}, against its limit", peak / 1e9, 1.0, 1, "GB")
