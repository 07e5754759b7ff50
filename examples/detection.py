"""A torchvision detector on boxes in COCO's format: samestep-train dataset=detection dataset.root=FOLDER

The folder has the images and an annotations.json. It needs pycocotools. The score is COCO's mAP, in percent. Crowds are
not trained on, and a box within one is neither right nor wrong. The tests load a stand-in for the published weights.
"""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models import get_model, get_model_weights
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as F

import samestep

Boxes = dict[str, Tensor]  # of one image: `boxes` by their corners, `labels`, and `iscrowd` or `scores`


class Scenes(samestep.Split):
    def __init__(self, files: list[Path], boxes: list[Boxes], flips: bool) -> None:
        self.files, self.boxes, self.flips = files, boxes, flips

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Boxes]:
        with Image.open(self.files[index]) as file:
            image, truth = F.pil_to_tensor(file.convert("RGB")) / 255, self.boxes[index]
        if self.flips and torch.rand(()) < 0.5:
            left, top, right, bottom = truth["boxes"].T
            mirrored = torch.stack([image.shape[2] - right, top, image.shape[2] - left, bottom], dim=1)
            return image.flip(2), truth | {"boxes": mirrored}
        return image, truth

    def collate(self, samples: list[tuple[Tensor, Boxes]]) -> tuple[list[Tensor], list[Boxes]]:
        """Lists, since images differ in their size and their number of boxes."""
        return [image for image, _ in samples], [truth for _, truth in samples]

    def describe(self, index: int) -> str:
        return str(self.files[index])


def boxes_of(annotations: list[dict[str, Any]], label_of: dict[int, int]) -> Boxes:
    for each in annotations:
        if len(each["bbox"]) != 4 or not min(each["bbox"][2:]) > 0:
            raise ValueError(
                f"A box of image {each['image_id']} is {each['bbox']}, and so has no area. Remove it"
            )
    sized = torch.tensor([each["bbox"] for each in annotations], dtype=torch.float32).view(-1, 4)
    return {
        "boxes": box_convert(sized, "xywh", "xyxy"),
        "labels": torch.tensor([label_of[each["category_id"]] for each in annotations], dtype=torch.int64),
        "iscrowd": torch.tensor([each.get("iscrowd", 0) for each in annotations], dtype=torch.int64),
    }


def read(root: str, annotations: str, fold: int, folds: int) -> samestep.Data:
    path = Path(root).expanduser() / annotations
    try:
        coco = json.loads(path.read_bytes())
        classes = [each["name"] for each in coco["categories"]]  # the label 0 is the background
        label_of = {each["id"]: label for label, each in enumerate(coco["categories"], 1)}
        by_image = {each["id"]: [] for each in coco["images"]}
        for each in coco["annotations"]:
            by_image[each["image_id"]].append(each)
        files = [Path(root).expanduser() / each["file_name"] for each in coco["images"]]
        boxes = [boxes_of(by_image[each["id"]], label_of) for each in coco["images"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = f"It lacks the key or the id {error}" if isinstance(error, KeyError) else error
        raise samestep.UserError(
            f"dataset.annotations={path} must have COCO's images, categories and annotations, with each bbox as "
            f"[left, top, width, height]. {problem}."
        ) from error
    train, val = samestep.fold(Scenes(files, boxes, flips=False), fold, folds)
    return samestep.Data(
        Subset(Scenes(files, boxes, flips=True), train.indices), val, facts={"classes": classes}
    )


class Detector(samestep.Task):
    def __init__(self, name: str, pretrained: bool, size: int, classes: list[str]) -> None:
        super().__init__()
        self.name, self.pretrained, self.classes = name, pretrained, classes
        self.net = get_model(
            name, weights_backbone=None, num_classes=len(classes) + 1, min_size=size, max_size=2 * size
        )
        for layer in self.net.modules():
            if pretrained and isinstance(layer, torch.nn.BatchNorm2d):
                layer.eval().requires_grad_(False)  # a few images give poor statistics

    def initialize(self, data: samestep.Data) -> None:
        """The published weights, but for the last layers, whose size depends on the classes."""
        if self.pretrained:
            file = get_model_weights(self.name).DEFAULT
            published = file.get_state_dict(check_hash=True, weights_only=True)
            last = {name: each for name, each in self.net.state_dict().items() if ".box_predictor." in name}
            self.net.load_state_dict(
                dict(published) | last
            )  # torchvision renames an older file's layers here

    def loss(self, batch: Any) -> dict[str, Tensor]:
        images, truths = batch
        # The box around a crowd is no object.
        objects = [{key: each[key][each["iscrowd"] == 0] for key in ("boxes", "labels")} for each in truths]
        terms = self.net(images, objects)
        return terms | {"loss": sum(terms.values())}

    def evaluate(self, batch: Any) -> dict[str, list[Boxes]]:
        images, truths = batch
        return {"found": self.net(images), "truth": truths}

    def score(self, outputs: dict[str, list[Boxes]], dataset: Any) -> dict[str, float]:
        metric = MeanAveragePrecision(sync_on_compute=False)  # this process has all ranks' outputs already
        metric.update(outputs["found"], outputs["truth"])
        if (scores := metric.compute())["map"] < 0:
            raise samestep.UserError("No validation image has a box. Choose another dataset.fold.")
        return {name: 100 * scores[name].item() for name in ("map", "map_50", "map_75")}
