"""The steps of `experiment=shakespeare_char` against a plain loop; tokenising and writing against transformers."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from measure import Row, race

from samestep.config.build.data import read_dataset
from samestep.tasks.language.data import python_docs
from samestep.tasks.language.gpt import GPT
from samestep.tasks.language.hf import HuggingFaceCausal
from samestep.tasks.language.tokenizers import Pretrained, transformers

STEPS, TURN = 250, 10
SETTINGS = ("experiment=shakespeare_char", "dataset.path=input.txt", f"trainer.max_steps={STEPS}")


class PlainLoop:
    """As nanoGPT runs on a CPU. `fused` gives it the faster AdamW, which nanoGPT takes only on a GPU."""

    def __init__(self, fused: bool) -> None:
        facts = read_dataset(jobs.job(*SETTINGS).cfg["dataset"]).facts
        self.model = GPT(**facts, layers=4, heads=4, width=128)
        self.tokens = torch.from_numpy(self.model.tokenizer.encode(Path("input.txt").read_text()))
        groups = self.model.parameter_groups(1e-3, 0.1)
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1, fused=fused)
        self.losses: list[float] = []

    def step(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3 * min(1, (len(self.losses) + 1) / 100)
        starts = torch.randint(len(self.tokens) - 64, (12,))
        windows = torch.stack([self.tokens[start : start + 65] for start in starts])
        loss = F.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


class TakingTurns(pl.Callback):
    """After every few steps of the run, each plain loop takes as many. All between two such moments is the run's."""

    loops: list[PlainLoop]
    times: list[list[float]]

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % TURN == 0:
            self.times.append([time.perf_counter()])
            for loop in self.loops:
                for _step in range(TURN):
                    loop.step()
                self.times[-1].append(time.perf_counter())


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        python_docs("docs", context=64)
        text = next(Path("docs").glob("*.txt")).rename("input.txt").read_text()
        yield from steps()
        if find_spec("transformers"):
            publish(text)
            yield from (tokenising(text, size) for size in (80, 2000))
            yield writing()


def publish(text: str) -> None:
    """A tokenizer of GPT-2's kind and a small GPT-2, in the folder `published`."""
    tokenizer = transformers().GPT2Tokenizer().train_new_from_iterator([text], 4096, show_progress=False)
    tokenizer.save_pretrained("published")
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers().GPT2Config(vocab_size=len(tokenizer), n_embd=384, n_layer=6, n_head=6, **ends)
    config.save_pretrained("published")


def tokenising(text: str, size: int) -> Row:
    """In CPU time, since a run's loader workers spread the records over the cores, as a batch's threads do."""
    ours, theirs = Pretrained("published"), transformers().AutoTokenizer.from_pretrained("published")
    texts = 3 * [text[start : start + size] for start in range(0, len(text), size)]

    def in_batches() -> list[list[int]]:
        return [ids for at in range(0, len(texts), 1000) for ids in theirs(texts[at : at + 1000]).input_ids]

    assert [ours.encode(each).tolist() for each in texts] == in_batches()
    times = race(lambda: list(map(ours.encode, texts)), in_batches, clock=time.process_time)
    return Row(f"tokenising texts of {size:,} characters, against batches of 1,000", *times, 1, "CPU s")


@torch.no_grad()
def writing(length: int = 120) -> Row:
    model = HuggingFaceCausal(Pretrained("published").facts, 128, "published", pretrained=False).eval()
    prompt = torch.from_numpy(model.tokenizer.encode("The class"))[None]

    def generate() -> str:
        return model.tokenizer.decode(model.net.generate(prompt, max_new_tokens=length, do_sample=False)[0])

    write = partial(model.write, "The class", length, temperature=0, seed=0)
    assert write() == generate()
    times = race(write, generate, clock=time.process_time)
    return Row(f"writing {length} tokens, against transformers' generate", *times, 1.1, "CPU s")


def steps() -> Iterator[Row]:
    TakingTurns.loops, TakingTurns.times = [PlainLoop(fused=False), PlainLoop(fused=True)], []
    jobs.run(*SETTINGS, f"+callbacks.turns._target_={__name__}.TakingTurns")
    losses = [json.loads(line)["loss"] for line in Path("run/trace.jsonl").read_text().splitlines()]
    for loop in TakingTurns.loops:
        assert len(loop.losses) == STEPS and abs(median(loop.losses[80:120]) - median(losses[80:120])) < 0.1
    times = torch.tensor(TakingTurns.times, dtype=torch.float64).flatten()
    ours, plain, fused = (times[2:].diff().view(-1, 3).T * 1000 / TURN).tolist()
    yield Row("a step of shakespeare_char, against a plain loop", ours, plain, 1, "ms")
    yield Row("the same, where that too has the fused AdamW", ours, fused, None, "ms")
