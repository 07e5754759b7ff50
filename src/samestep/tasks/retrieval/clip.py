"""open_clip's two encoders as IRRA uses them, and their pretrained weights."""

import math
import zipfile
from contextlib import suppress
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.errors import UserError
from samestep.resume import store
from samestep.tasks.retrieval import internals

ARCHITECTURE = "ViT-B-16-quickgelu"
WAYS_OUT = (
    "Set model.pretrained to a file of CLIP ViT-B/16 weights, such as open_clip_model.safetensors from "
    "huggingface.co/timm/vit_base_patch16_clip_224.openai, or to null for random weights."
)


class Encoders(open_clip.CLIP):
    """CLIP with a feature for every token, and without its learned temperature."""

    def __init__(
        self,
        image_size: tuple[int, int],
        patch_size: int,
        image_width: int,
        width: int,
        head_width: int,
        layers: int,
        vocabulary_size: int,
    ) -> None:
        vision = open_clip.CLIPVisionCfg(
            image_size=image_size,
            patch_size=patch_size,
            width=image_width,
            head_width=head_width,
            layers=layers,
            pool_type="none",
        )
        text = open_clip.CLIPTextCfg(
            vocab_size=vocabulary_size, width=width, heads=width // head_width, layers=layers
        )
        super().__init__(width, vision, text, quick_gelu=True)
        del self.logit_scale

    def image_tokens(self, images: Tensor) -> Tensor:
        """[rows, 1 + patches, width]; the first is the image's feature."""
        return self.visual(images)

    def text_tokens(self, tokens: Tensor) -> Tensor:
        """[rows, length, width]. Attention is causal, so padding may be left off."""
        return internals.text_tokens(self, tokens)

    def fit_positions(self, positions: Tensor) -> Tensor:
        """Resize position embeddings made for a square image; leave any others as they are."""
        ours = self.visual.positional_embedding
        square = positions.ndim == 2 and len(positions) > 1 and math.sqrt(len(positions) - 1).is_integer()
        if square and len(positions) != len(ours):
            return resize_positions(positions.to(ours.dtype), self.visual.grid_size)
        return positions

    def load_pretrained(self, pretrained: str) -> None:
        """Fill every tensor, or refuse: half-loaded encoders would train on without a sign."""
        state = _read_weights(pretrained)
        if "visual.positional_embedding" in state:
            state["visual.positional_embedding"] = self.fit_positions(state["visual.positional_embedding"])
        ours = self.state_dict()
        unfit = [name for name in ours if name not in state or state[name].shape != ours[name].shape]
        if unfit:
            raise UserError(
                f"model.pretrained={pretrained} does not fit: {len(unfit)} of {len(ours)} tensors are "
                f"missing or have another shape, such as {unfit[0]}. {WAYS_OUT} "
                "A trained model goes in init_from."
            )
        self.load_state_dict({name: state[name] for name in ours})


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """IRRA's resize is bilinear without antialiasing; open_clip's own is bicubic with it."""
    side = math.isqrt(len(positions) - 1)
    square = positions[1:].T.reshape(1, -1, side, side)
    resized = F.interpolate(square, grid, mode="bilinear", align_corners=False)
    return torch.cat([positions[:1], resized[0].flatten(1).T])


def _read_weights(pretrained: str) -> dict[str, Tensor]:
    file = Path(pretrained).expanduser()
    if not file.is_file():
        file = _download(pretrained)
    if _is_torchscript(file):
        raise UserError(
            f"model.pretrained={pretrained} is a TorchScript program, and loading it would run its code. {WAYS_OUT} "
            "If you trust it, torch.save(torch.jit.load(FILE).state_dict(), NEW) converts it under torch 2.14."
        )
    try:
        return store.weights_in(store.read(file))
    except UserError as error:
        raise UserError(
            f"model.pretrained={pretrained} is not a file of weights: {error} {WAYS_OUT}"
        ) from None


def _is_torchscript(file: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # loading it will tell of any damage
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def _download(tag: str) -> Path:
    source = open_clip.get_pretrained_cfg(ARCHITECTURE, tag)
    if not source:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(ARCHITECTURE))
        raise UserError(
            f"model.pretrained={tag} is neither a file nor a name on the hub ({tags}). {WAYS_OUT}"
        )
    try:
        return Path(open_clip.download_pretrained(source))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"model.pretrained={tag} could not be downloaded: {error!s:.200}\n{WAYS_OUT}"
        ) from None
