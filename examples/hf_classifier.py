"""Fine-tune a Hugging Face model on a CSV of labelled texts: samestep-train dataset=hf_classifier dataset.path=FILE"""

import hashlib
import logging
import unicodedata
from collections import Counter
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


def read_columns(path: str, separator: str, text: str, label: str) -> tuple[list[str], list[str]]:
    """The separator is the first under which the header has both columns, in any case."""
    wanted = [text.casefold(), label.casefold()]
    for each in dict.fromkeys([separator, ",", ";", "\t"]):
        header = [cell.casefold() for row in cells_of(path, each, nrows=1) for cell in row]
        if all(header.count(name) == 1 for name in wanted):
            rows, (of_text, of_label) = cells_of(path, each)[1:], map(header.index, wanted)
            return [row[of_text] for row in rows], [row[of_label] for row in rows]
    raise samestep.UserError(
        f"The first row of {path} must name dataset.text={text} and dataset.label={label} once each, but it is "
        f"{cells_of(path, separator, nrows=1)}. Set those two, or the separator, as in \"dataset.separator='|'\"."
    )


def cells_of(path: str, separator: str, nrows: int | None = None) -> list[list[str]]:
    try:
        # With no header, pandas refuses a row of too many cells rather than cut it short.
        table = pd.read_csv(path, sep=separator, header=None, dtype=str, keep_default_na=False, nrows=nrows)
    except (OSError, ValueError) as error:
        raise samestep.UserError(
            f"dataset.path={path} must be a CSV in UTF-8, with quotes around a text that has a {separator!r}. {error}"
        ) from error
    return [[cell.strip() for cell in row] for row in table.to_numpy() if "".join(row).strip()]


def read(
    path: str, separator: str, text: str, label: str, name: str, max_length: int, fold: int, folds: int
) -> samestep.Data:
    sentences, names = read_columns(path, separator, text, label)
    if "" in names:
        raise samestep.UserError(f"Record {names.index('') + 1} of {path} has no {label}. Give it one.")
    classes = sorted(set(names))
    if len({unicodedata.normalize("NFKC", each).casefold() for each in classes}) < len(classes):
        raise samestep.UserError(f"{path} spells a {label} in two ways: {classes}. Choose one.")
    if rare := {each: count for each, count in Counter(names).items() if count < folds}:
        logging.warning(f"These classes of {path} have hardly any rows. Are they typing errors? {rare}")
    texts = Texts(sentences, [classes.index(each) for each in names], name, max_length)
    train, val = samestep.fold(texts, fold, folds, labels=texts.labels)
    fingerprint = hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
    facts = {"classes": classes, "max_length": max_length}  # for the model's constructor
    return samestep.Data(train, val, facts=facts, fingerprint=fingerprint, notes=dict(Counter(names)))


class Classifier(samestep.Task):
    def __init__(self, name: str, classes: list[str], max_length: int) -> None:
        super().__init__()
        names = dict(enumerate(classes))
        config = AutoConfig.from_pretrained(
            name, id2label=names, label2id={each: n for n, each in names.items()}
        )
        self.name, self.classes = name, classes
        self.net = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(
            name, model_max_length=max_length
        )  # it is exported too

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

    def forward(self, texts: list[str]) -> list[str]:
        """The class of each text."""
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        return [self.classes[index] for index in self.net(**tokens).logits.argmax(dim=1)]

    def answer(self, query: str) -> None:
        """For samestep-predict."""
        print(*self([query]))
