"""Fine-tune a Hugging Face model on a CSV of labelled texts: samestep-train dataset=hf_classifier dataset.path=FILE"""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import samestep


class Texts(samestep.Split):
    in_memory = True  # so it needs no loader workers

    def __init__(self, texts: list[str], labels: list[int], name: str, max_length: int) -> None:
        self.texts, self.labels, self.max_length = texts, labels, max_length
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.texts[index], self.labels[index]

    def collate(self, samples: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
        texts, labels = zip(*samples, strict=True)
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return dict(tokens), torch.tensor(labels)


def read(
    path: str, text: str, label: str, name: str, max_length: int, fold: int, folds: int
) -> samestep.Data:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, usecols=[text, label], index_col=False)
    except (OSError, ValueError) as error:
        raise samestep.UserError(
            f"dataset.path={path} must be a CSV in UTF-8, with commas and the columns dataset.text={text} and "
            f"dataset.label={label}. {error}"
        ) from error
    names = table[label].str.strip()
    if (names == "").any():
        raise samestep.UserError(
            f"Record {(names == '').argmax() + 1} of {path} has no {label}. Give it one."
        )
    classes = sorted(set(names))
    texts = Texts(table[text].tolist(), [classes.index(each) for each in names], name, max_length)
    train, val = samestep.fold(texts, fold, folds, labels=texts.labels)
    fingerprint = hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
    return samestep.Data(train, val, facts={"classes": classes}, fingerprint=fingerprint)


class Classifier(samestep.Task):
    def __init__(self, name: str, classes: list[str]) -> None:
        super().__init__()
        names = dict(enumerate(classes))
        config = AutoConfig.from_pretrained(
            name, id2label=names, label2id={each: n for n, each in names.items()}
        )
        self.name, self.net = (
            name,
            AutoModelForSequenceClassification.from_config(config, dtype=torch.float32),
        )
        self.tokenizer = AutoTokenizer.from_pretrained(name)  # an export takes it along

    def initialize(self, data: samestep.Data) -> None:
        """Only a new run calls this, so a resume does not read the published weights again."""
        published = AutoModelForSequenceClassification.from_pretrained(
            self.name, config=self.net.config, ignore_mismatched_sizes=True
        )
        self.net.load_state_dict(published.state_dict())

    def loss(self, batch: Any) -> Tensor:
        return self.evaluate(batch)["loss"].mean()

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        tokens, labels = batch
        logits = self.net(**tokens).logits
        return {
            "loss": F.cross_entropy(logits, labels, reduction="none"),
            "accuracy": 100.0 * (logits.argmax(dim=1) == labels),
        }
