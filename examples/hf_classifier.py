"""Fine-tune a Hugging Face model on a CSV of labelled texts: samestep-train dataset=hf_classifier dataset.path=FILE

The file is UTF-8, with the columns `text` and `label`, parted by commas, semicolons or tabs. A fifth of its rows
validate, and there is no test split. It needs transformers. After training:

    samestep-predict checkpoint=RUN query="Worth every penny"
    samestep-export checkpoint=RUN output=model
    transformers.pipeline("text-classification", "model/huggingface")

The constructor reads the config and the tokenizer by name. Offline, pass name="model/huggingface" to `samestep.load`.
"""

import csv
import hashlib
import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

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
    if len(separator) != 1:
        raise samestep.UserError(
            f"dataset.separator={separator} must be one character. Tabs need no setting."
        )
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig", newline="") as file:
            lines = list(file)
    except (OSError, ValueError) as error:
        raise samestep.UserError(f"dataset.path={path} must be a CSV in UTF-8. {error}") from error
    csv.field_size_limit(2**31 - 1)
    first = next((line for line in lines if line.strip()), "")
    wanted = [text.casefold(), label.casefold()]
    for each in dict.fromkeys([separator, ",", ";", "\t"]):
        header = [cell.strip().casefold() for cell in next(csv.reader([first], delimiter=each))]
        if all(header.count(name) == 1 for name in wanted):
            rows = unquoted_rows(lines, len(header)) if each == "\t" and '"' not in first else []
            rows = (rows or quoted_rows(lines, each, len(header), path))[1:]
            of_text, of_label = map(header.index, wanted)
            return [row[of_text].strip() for row in rows], [row[of_label].strip() for row in rows]
    raise samestep.UserError(
        f"The first row of {path} must name dataset.text={text} and dataset.label={label} once each, but it is "
        f"{first.strip()[:200]!r}. Set those two, or the separator, as in \"dataset.separator='|'\"."
    )


def unquoted_rows(lines: list[str], width: int) -> list[list[str]]:
    """Between tabs, a quote is often just a character. Empty unless each line is a whole row, and one shows that."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    quoted = [cell for row in rows for cell in row if cell.startswith('"')]
    is_stray = any(not re.fullmatch(r'"([^"]|"")*"', cell) for cell in quoted)
    return rows if is_stray and all(len(row) == width for row in rows) else []


def quoted_rows(lines: list[str], separator: str, width: int, path: str) -> list[list[str]]:
    reader, rows, line = csv.reader(lines, delimiter=separator, strict=True), [], 1
    try:
        for row in reader:
            if len(row) > width:
                raise csv.Error(f"{len(row)} cells, and the header has {width}")
            if "".join(row).strip():
                rows.append(row + [""] * (width - len(row)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise samestep.UserError(
            f"{path}, line {line}: {error}. Put quotes around a text that has a {separator!r} or a quote, and "
            "double each quote within it."
        ) from error
    return rows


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
