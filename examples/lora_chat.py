"""LoRA on chats in JSONL: samestep-train dataset=lora_chat dataset.path=FILE

It needs peft. Each line is a chat that ends with an answer, and the loss is over the tokens of all answers:

    {"messages": [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Green."}]}

A tenth of the chats validate. `exact_match` is the share of last answers that the model writes as you did, within
`model.max_new_tokens`. After training:

    samestep-predict checkpoint=RUN query="Name a colour."
    samestep-export checkpoint=RUN output=adapter
    peft.AutoPeftModelForCausalLM.from_pretrained("adapter/huggingface", dtype="float32")
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep

IGNORED = -100  # the label of a token that is no part of an answer
ROLES = ("system", "user", "assistant")


def tokenizer_of(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    if not tokenizer.chat_template:
        raise samestep.UserError(
            f"model.name={name} has no chat template. Choose an instruction-tuned model."
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if "strftime_now" in (template := tokenizer.get_chat_template()):  # the data would change at midnight
        tokenizer.chat_template = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}" + template
    return tokenizer


def messages_in(line: str) -> list[dict[str, str]]:
    record = json.loads(line)
    if not (isinstance(record, dict) and isinstance(messages := record.get("messages"), list)):
        raise ValueError('each line must be like {"messages": [{"role": "user", "content": "Hi"}, ...]}')
    for each in messages:
        if not (
            isinstance(each, dict) and each.get("role") in ROLES and isinstance(each.get("content"), str)
        ):
            raise ValueError(f"a message needs a role among {ROLES} and a text as its content: {each!r:.200}")
    if len(messages) < 2 or messages[0]["role"] == "assistant" or messages[-1]["role"] != "assistant":
        raise ValueError("a chat must begin with the system or the user, and end with the assistant's answer")
    return messages


def tokenized(messages: list[dict[str, str]], tokenizer: Any) -> dict[str, Any]:
    """An answer is all that the template adds to the prompt for it, so its end mark is learnt too."""

    def text_of(count: int, as_prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages[:count], add_generation_prompt=as_prompt, tokenize=False
        )

    text = text_of(len(messages))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, return_tensors="pt")
    tokens, (starts, ends) = encoded["input_ids"][0], encoded["offset_mapping"][0].T
    in_an_answer = torch.zeros(len(tokens), dtype=torch.bool)
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt, answered = text_of(number, as_prompt=True), text_of(number + 1)
            if not (text.startswith(answered) and answered.startswith(prompt)):
                raise ValueError(
                    "this model's template rewrites earlier turns. Give each answer a chat of its own"
                )
            in_an_answer |= (ends > len(prompt)) & (starts < len(answered))
    return {
        "tokens": tokens,
        "labels": tokens.masked_fill(~in_an_answer, IGNORED),
        "prompt": prompt,  # for the last answer
        "answer": messages[-1]["content"],
    }


class Chats(samestep.Split):
    in_memory = True  # so it needs no loader workers

    def __init__(self, chats: list[dict[str, Any]]) -> None:
        self.chats = chats

    def __len__(self) -> int:
        return len(self.chats)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.chats[index]

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Padding at the end needs no mask, as no token looks ahead."""
        batch: dict[str, Any] = {key: [each[key] for each in samples] for key in samples[0]}
        for key, padding in (("tokens", 0), ("labels", IGNORED)):
            batch[key] = pad_sequence(batch[key], batch_first=True, padding_value=padding)
        return batch


def read(path: str, name: str, max_length: int, fold: int, folds: int) -> samestep.Data:
    tokenizer, chats = tokenizer_of(name), []
    try:
        content = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise samestep.UserError(f"dataset.path={path} must be a JSONL file in UTF-8. {error}") from error
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            chats.append(tokenized(messages_in(line), tokenizer))
            if (length := len(chats[-1]["tokens"])) > max_length:
                raise ValueError(
                    f"it has {length} tokens. Shorten it, or raise dataset.max_length={max_length}"
                )
        except json.JSONDecodeError as error:
            raise samestep.UserError(
                f"{path}, line {number}: {error.msg}. Write one JSON object on each line."
            ) from error
        except (ValueError, TemplateError) as error:
            raise samestep.UserError(f"{path}, line {number}: {error}.") from error
    fingerprint = hashlib.sha256()
    for chat in chats:
        fingerprint.update(str([chat["tokens"].tolist(), chat["labels"].tolist()]).encode())
    train, val = samestep.fold(Chats(chats), fold, folds)
    return samestep.Data(train, val, fingerprint=fingerprint.hexdigest())


class Assistant(samestep.Task):
    def __init__(self, name: str, rank: int, layers: list[str], dropout: float, max_new_tokens: int) -> None:
        super().__init__()
        # Here, and not in `initialize`: an export then leaves the base model out.
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules=list(layers),
            lora_dropout=dropout,
        )
        self.net = get_peft_model(base, lora).train()  # `from_pretrained` gives it in eval mode
        self.tokenizer = tokenizer_of(name)
        self.max_new_tokens = max_new_tokens

    def surprise(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """For each chat, the summed loss of its answers' tokens, and their number."""
        logits, labels = self.net(batch["tokens"], use_cache=False).logits[:, :-1], batch["labels"][:, 1:]
        losses = F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="none"
        )
        return losses.view(labels.shape).sum(dim=1), (labels != IGNORED).sum(dim=1)

    def loss(self, batch: dict[str, Any]) -> Tensor:
        return samestep.mean(*self.surprise(batch))  # each token counts alike, whichever device has it

    def evaluate(self, batch: dict[str, Any]) -> dict[str, Any]:
        loss, count = self.surprise(batch)
        return {
            "loss": loss,
            "count": count,
            "written": self.write(batch["prompt"]),
            "answer": batch["answer"],
        }

    def score(self, outputs: dict[str, Any], dataset: Any) -> dict[str, float]:
        pairs = zip(outputs["written"], outputs["answer"], strict=True)
        matches = [written.strip() == answer.strip() for written, answer in pairs]
        loss = outputs["loss"].sum() / outputs["count"].sum()
        return {"loss": loss.item(), "exact_match": 100 * sum(matches) / len(matches)}

    def write(self, prompts: list[str]) -> list[str]:
        """Each prompt's most likely continuation, token by token."""
        tokens = self.tokenizer(prompts, add_special_tokens=False, padding=True, return_tensors="pt")
        written = self.net.generate(
            **tokens.to(self.device),
            max_new_tokens=self.max_new_tokens,
            do_sample=False,  # these three, whatever the model was published with
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        return self.tokenizer.batch_decode(
            written[:, tokens["input_ids"].shape[1] :], skip_special_tokens=True
        )

    def answer(self, query: str) -> None:
        """For samestep-predict."""
        chat = [{"role": "user", "content": query}]
        print(
            *self.write(
                [self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)]
            )
        )
