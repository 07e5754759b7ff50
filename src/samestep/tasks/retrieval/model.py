"""IRRA (Jiang and Ye, CVPR 2023): CLIP's encoders, plus heads that serve in training only.

The modules keep IRRA's names, so that its checkpoints load as they are.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, Transformer
from torch import Tensor, nn

from samestep.data.source import leaves
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.system.devices.rows import gather, mean
from samestep.task import Task
from samestep.tasks.retrieval import losses, metrics, pictures, search
from samestep.tasks.retrieval.clip import Encoders
from samestep.tasks.retrieval.data import EvaluationPairs, check_image_size
from samestep.tasks.retrieval.text import CONTEXT_LENGTH, VOCABULARY_SIZE
from samestep.tasks.retrieval.transforms import normalize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOSSES = ("sdm", "itc", "cmpm", "tal", "id", "mlm")


class Retriever(Task):
    """`losses` maps names to weights. The default sizes are CLIP ViT-B/16's. See conf/model/irra.yaml."""

    training_only = ("classifier", "cross_", "ln_", "mlm_head")
    facts_without_data = MappingProxyType({"num_identities": 1})

    def __init__(
        self,
        num_identities: int,
        losses: Mapping[str, float],
        pretrained: str | None = None,
        align_masked_text: bool = False,
        temperature: float = 0.02,
        dropout: float = 0.0,
        head_lr_factor: float = 5.0,
        bias_lr_factor: float = 2.0,
        image_size: Sequence[int] = (384, 128),
        patch_size: int = 16,
        image_width: int = 768,
        width: int = 512,
        head_width: int = 64,
        layers: int = 12,
        cross_layers: int = 4,
        vocabulary_size: int = VOCABULARY_SIZE,
    ) -> None:
        super().__init__()
        self.loss_weights = _chosen_losses(losses)
        self.image_size, self.feature_width = check_image_size(image_size), width
        if not temperature > 0:
            raise UserError(f"model.temperature={temperature} must be above 0. IRRA's is 0.02.")
        if any(side % patch_size for side in self.image_size):
            raise UserError(
                f"model.image_size={image_size} must be multiples of the patch size, {patch_size}."
            )
        if width % head_width or image_width % head_width:
            raise UserError(
                f"model.width and model.image_width must be multiples of head_width={head_width}."
            )
        self.pretrained, self.align_masked_text, self.temperature = pretrained, align_masked_text, temperature
        self.head_lr_factor, self.bias_lr_factor = head_lr_factor, bias_lr_factor

        self.base_model = Encoders(
            self.image_size, patch_size, image_width, width, head_width, layers, vocabulary_size
        )
        self.dropout = nn.Dropout(dropout)
        if "id" in self.loss_weights:
            self.classifier = nn.Linear(width, num_identities)
            nn.init.normal_(self.classifier.weight, std=0.001)
            nn.init.zeros_(self.classifier.bias)
        if "mlm" in self.loss_weights:
            self._add_cross_modal(width, width // head_width, cross_layers, vocabulary_size)

    def _add_cross_modal(self, width: int, heads: int, layers: int, vocabulary_size: int) -> None:
        self.cross_attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.cross_modal_transformer = Transformer(width, layers, heads, act_layer=QuickGELU)
        self.ln_pre_t, self.ln_pre_i, self.ln_post = (nn.LayerNorm(width) for _ in range(3))
        dense, fc = nn.Linear(width, width), nn.Linear(width, vocabulary_size)
        self.mlm_head = nn.Sequential(
            OrderedDict(dense=dense, gelu=QuickGELU(), ln=nn.LayerNorm(width), fc=fc)
        )

        blocks = self.cross_modal_transformer.resblocks
        attentions = [self.cross_attn, *(block.attn for block in blocks)]
        for attention in attentions:
            nn.init.normal_(attention.in_proj_weight, std=width**-0.5)
        for layer in [dense, *(block.mlp.c_fc for block in blocks)]:
            nn.init.normal_(layer.weight, std=(2 * width) ** -0.5)
        for layer in [fc, *(a.out_proj for a in attentions), *(block.mlp.c_proj for block in blocks)]:
            nn.init.normal_(layer.weight, std=(2 * layers * width) ** -0.5)

    def initialize(self, data: Data) -> None:
        if self.pretrained is not None:
            self.base_model.load_pretrained(str(self.pretrained))

    def check(self, data: Data) -> None:
        """Any set will do, once its images have this model's size."""
        for _, pairs in leaves([split for split in (data.val, data.test) if split]):
            if not isinstance(pairs, EvaluationPairs):
                raise UserError("This model retrieves people. Choose a dataset= of images and captions.")
            pairs.images = pairs.images.resized(self.image_size)

    def load_weights(self, state: Mapping[str, Tensor]) -> list[str]:
        if "visual.proj" in state:  # bare CLIP
            state = {f"base_model.{name}": tensor for name, tensor in state.items()}
        if (name := "base_model.visual.positional_embedding") in state:
            state = {**state, name: self.base_model.fit_positions(state[name])}
        return super().load_weights(state)

    def parameter_groups(self, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """IRRA's groups, with their oddity: the cross-modal biases learn as slowly as CLIP's."""
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            bias = name.endswith("bias")
            if name.startswith(("classifier", "mlm_head")) or (name.startswith("cross") and not bias):
                factor = self.head_lr_factor
            else:
                factor = self.bias_lr_factor if bias else 1.0
            groups.setdefault((lr * factor, 0.0 if bias else weight_decay), []).append(parameter)
        return [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Find the words to guess here, on the CPU. To count them, a GPU would have to finish its queue."""
        if not (isinstance(batch, dict) and "to_guess" in batch):
            return batch
        places = batch["to_guess"].nonzero()
        return {**batch, "places": places.pin_memory() if batch["to_guess"].is_pinned() else places}

    def loss(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        tokens, masked = batch["tokens"], batch["masked_tokens"]
        aligned = masked if self.align_masked_text else tokens
        if "mlm" in self.loss_weights:
            to_guess = (batch["places"] if "places" in batch else batch["to_guess"].nonzero()).unbind(1)
            image_tokens = self.image_tokens(batch["images"])
            # The cross-modal blocks attend to padding, so here it counts.
            masked_tokens = self.base_model.text_tokens(F.pad(masked, (0, CONTEXT_LENGTH - masked.shape[1])))
            text_tokens = masked_tokens if self.align_masked_text else self.base_model.text_tokens(tokens)
            terms = {"mlm": self._mlm_loss(image_tokens, masked_tokens, to_guess, tokens)}
        else:
            image_tokens, text_tokens = (
                self.image_tokens(batch["images"]),
                self.base_model.text_tokens(aligned),
            )
            terms = {}
        image = self.dropout(_precise(image_tokens[:, 0]))
        text = self.dropout(_precise(_at_end(text_tokens, tokens)))
        with torch.autocast(image.device.type, enabled=False):
            terms |= self._alignment_losses(image, text, batch["identity"])
        total = torch.stack([weight * terms[name] for name, weight in self.loss_weights.items()]).sum()
        return {"loss": total, **terms}

    def _alignment_losses(self, image: Tensor, text: Tensor, identity: Tensor) -> dict[str, Tensor]:
        images, texts = gather(torch.stack([image, text], dim=1)).unbind(dim=1)
        identities = gather(identity)

        def classify(features: Tensor) -> Tensor:
            weight, bias = (each.to(features.dtype) for each in self.classifier.parameters())
            return F.cross_entropy(F.linear(features, weight, bias), identity, reduction="none")

        recipes = {
            "sdm": lambda: losses.sdm(images, texts, identities, self.temperature),
            "itc": lambda: losses.itc(images, texts, self.temperature),
            "cmpm": lambda: losses.cmpm(images, texts, identities),
            "tal": lambda: losses.tal(images, texts, identities),
            "id": lambda: mean((classify(image) + classify(text)) / 2),
        }
        return {name: recipe() for name, recipe in recipes.items() if name in self.loss_weights}

    def _mlm_loss(self, image: Tensor, text: Tensor, to_guess: tuple[Tensor, ...], tokens: Tensor) -> Tensor:
        logits = _precise(self.guess_words(image, text, to_guess))
        per_word = F.cross_entropy(logits, tokens[to_guess] % logits.shape[1], reduction="none")
        blank = logits.new_zeros(tokens.shape)
        per_row = blank.index_put(to_guess, per_word).sum(dim=1)
        words_per_row = blank.index_put(to_guess, torch.ones_like(per_word)).sum(dim=1)
        return mean(per_row, words_per_row)

    def guess_words(self, image_tokens: Tensor, text_tokens: Tensor, places: tuple[Tensor, ...]) -> Tensor:
        """Logits over the vocabulary at the (rows, positions) in `places`, about one position in twenty."""
        image_tokens = self.ln_pre_i(image_tokens)
        # IRRA has no residual here: the text acts through the attention weights alone.
        x, _ = self.cross_attn(self.ln_pre_t(text_tokens), image_tokens, image_tokens, need_weights=False)
        return self.mlm_head(self.ln_post(self.cross_modal_transformer(x)[places]))

    def image_tokens(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.image_size:
            raise UserError(
                f"The images are {list(images.shape[2:])}. Set dataset.image_size={list(self.image_size)}."
            )
        return self.base_model.image_tokens(normalize(images, self.base_model.text_projection.dtype))

    def embed_images(self, images: Tensor) -> Tensor:
        """Features of unit length for uint8 images."""
        return F.normalize(_precise(self.image_tokens(images)[:, 0]))

    def embed_texts(self, tokens: Tensor) -> Tensor:
        return F.normalize(_precise(_at_end(self.base_model.text_tokens(tokens), tokens)))

    def evaluate(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        text, in_gallery = self.embed_texts(batch["tokens"]), batch["in_gallery"]
        image = torch.zeros_like(text)
        if in_gallery.any():
            image[in_gallery] = self.embed_images(batch["images"][in_gallery])
        elif self.sharded:  # the other ranks need this one's shards of the image tower
            self.embed_images(batch["images"][:1])
        return {"text": text, "image": image}

    def score(self, outputs: dict[str, Tensor], dataset: EvaluationPairs) -> dict[str, float]:
        *_, per_query = _rank(outputs, dataset)
        return {name: float(values.mean()) for name, values in per_query.items()}

    def pictures(self, outputs: dict[str, Tensor], dataset: EvaluationPairs) -> dict[str, "Figure"]:
        queries, gallery, per_query = _rank(outputs, dataset)
        order = np.argsort(-per_query["map"], kind="stable")
        return {
            "Best queries": pictures.ranked_queries(order[:4], queries, gallery, dataset),
            "Worst queries": pictures.ranked_queries(order[::-1][:4], queries, gallery, dataset),
        }

    def batch_pictures(self, batch: dict[str, Tensor]) -> dict[str, "Figure"]:
        tokens = batch["masked_tokens" if self.align_masked_text else "tokens"]
        figure = pictures.training_batch(batch["images"].cpu().numpy(), tokens.cpu().numpy())
        return {"An augmented training batch": figure}

    def answer(
        self,
        data: Callable[[], Data],
        cache: Path,
        query: str | None = None,
        gallery: str | None = None,
        top: int = 10,
        output: str | Path = "search.png",
    ) -> None:
        search.answer(self, data, cache, query, gallery, top, Path(output).expanduser())


def _chosen_losses(weights: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise UserError(f"model.losses={weights} should give weights by name, as in model.losses.itc=1.")
    for name, weight in weights.items():
        if name not in LOSSES:
            raise UserError(f"model.losses.{name} is unknown. The losses are {', '.join(LOSSES)}.")
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"model.losses.{name}={weight} should be a weight of 0 or more.")
    if not any(weights.values()):
        raise UserError("Every weight in model.losses is 0. Turn one on, as in model.losses.sdm=1.")
    return {name: weights[name] for name in LOSSES if weights.get(name)}


def _precise(x: Tensor) -> Tensor:
    """At least float32: the losses' 1e-8 is zero in float16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _at_end(features: Tensor, tokens: Tensor) -> Tensor:
    """A sentence's feature is that of its end token, which has the highest id."""
    return features[torch.arange(len(tokens), device=tokens.device), tokens.argmax(dim=1)]


def _rank(
    outputs: dict[str, Tensor], dataset: EvaluationPairs
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    queries = outputs["text"].numpy()
    labels, in_gallery = dataset.labels[: len(queries)], dataset.in_gallery[: len(queries)]
    gallery = outputs["image"].numpy()[in_gallery]
    scores = metrics.similarities(queries, gallery)
    return queries, gallery, metrics.score_queries(scores, labels, labels[in_gallery])
