"""Other people's models, written as their own documentation shows. They follow no rule of ours."""

import torch
import torch.nn.functional as F

import samestep
import toy


class Images:
    def __init__(self, size, seed, side=16):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % 3
        self.images = torch.randn(size, 3, side, side, generator=generator) + self.labels[:, None, None, None]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * torch.randn(self.images.shape[1:]), self.labels[index]


def images(size=40, side=16):
    return samestep.Data(
        Images(size, 0, side), Images(11, 1, side), Images(7, 2, side), {"num_classes": 3}, "images"
    )


class ResNet(samestep.Task):
    """BatchNorm, DropPath, `F.dropout`, and a mixup that draws from NumPy and changes its batch in place."""

    def __init__(self, num_classes):
        import timm.data

        super().__init__()
        self.net = timm.create_model(
            "test_resnet", num_classes=num_classes, drop_path_rate=0.2, drop_rate=0.1, channels=(4, 4, 4, 4)
        )
        self.mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=num_classes)

    def loss(self, batch):
        toy.note("rows", len(batch[0]))
        images, targets = self.mixup(*batch)
        return F.cross_entropy(self.net(images), targets)

    def evaluate(self, batch):
        toy.note("rows", len(batch[0]))
        return {"loss": F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")}


class Sentences:
    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.randint(2, 14, (size,), generator=generator)
        self.tokens = [torch.randint(1, 30, (length,), generator=generator) for length in lengths]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return self.tokens[index]

    def collate(self, samples):
        from transformers import BatchEncoding

        tokens = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
        return BatchEncoding({"input_ids": tokens, "attention_mask": tokens != 0, "labels": tokens[:, 0] % 3})


def sentences(size=33):
    return samestep.Data(Sentences(size, 0), Sentences(11, 1), Sentences(7, 2), {"num_classes": 3}, "words")


class Bert(samestep.Task):
    def __init__(self, num_classes):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        self.net = BertForSequenceClassification(BertConfig(vocab_size=30, num_labels=num_classes, **sizes))

    def loss(self, batch):
        return self.net(**batch).loss

    def evaluate(self, batch):
        labels = batch.pop("labels")
        return {"loss": F.cross_entropy(self.net(**batch).logits, labels, reduction="none")}


class Llama(samestep.Task):
    """Its input and output share a weight, it keeps a key-value cache, and it is scored on what it generates."""

    def __init__(self, num_classes):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        self.net = LlamaForCausalLM(
            LlamaConfig(vocab_size=30, tie_word_embeddings=True, pad_token_id=0, **sizes)
        )

    def loss(self, batch):
        return self.net(batch["input_ids"], batch["attention_mask"], labels=batch["input_ids"]).loss

    def evaluate(self, batch):
        tokens = self.net.generate(
            batch["input_ids"][:, :2], max_new_tokens=5, eos_token_id=list(range(1, 15))
        )
        return {"loss": tokens.sum(1).float()}


class Distilled(Llama):
    """transformers adds the hooks that collect hidden states at the first call that asks for them."""

    def loss(self, batch):
        states = self.net(input_ids=batch["input_ids"], output_hidden_states=True).hidden_states
        return super().loss(batch) + sum(each.square().mean() for each in states)
