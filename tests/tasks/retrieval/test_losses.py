import math

import pytest
import torch
import torch.nn.functional as F

from samestep.tasks.retrieval import losses


@pytest.fixture
def features():
    image, text = torch.randn(2, 6, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return image.requires_grad_(), text, torch.tensor([0, 0, 1, 2, 2, 2])


def test_losses_are_irras(reference):
    case = reference["losses"]
    image, text, identity = (torch.tensor(case[name]) for name in ("image", "text", "pids"))
    assert losses.sdm(image, text, identity, 1 / case["scale"]).item() == pytest.approx(case["sdm"], rel=1e-6)
    assert losses.itc(image, text, 1 / case["scale"]).item() == pytest.approx(case["itc"], rel=1e-6)
    assert losses.cmpm(image, text, identity).item() == pytest.approx(case["cmpm"], rel=1e-6)


def test_sdm_and_cmpm_follow_their_formulas(features):
    image, text, identity = features

    def divergence(logits, power):
        total = 0
        for i, row in enumerate(logits.softmax(dim=1).tolist()):
            same = [int(other == identity[i]) for other in identity]
            total += sum(
                p * math.log(p / (y / sum(same) ** power + 1e-8)) for p, y in zip(row, same, strict=True)
            )
        return total / len(logits)

    a, b = F.normalize(image), F.normalize(text)
    assert losses.sdm(*features, 0.5).item() == pytest.approx(
        divergence(2 * a @ b.T, 1) + divergence(2 * b @ a.T, 1)
    )
    assert losses.cmpm(*features).item() == pytest.approx(
        divergence(image @ b.T, 0.5) + divergence(text @ a.T, 0.5)
    )


def test_tal_and_its_gradient_follow_the_formula(features):
    image, text, identity = features
    cosine = F.cosine_similarity(image[:, None], text[None], dim=-1)
    expected = 0
    for row, person in zip([*cosine, *cosine.T], [*identity, *identity], strict=True):
        positives, negatives = row[identity == person], row[identity != person]
        positive = positives @ (positives.detach() / 0.015).softmax(dim=0)
        expected += (0.1 - positive + 0.015 * (negatives / 0.015).exp().sum().log()).clamp(min=0)
    ours = losses.tal(*features)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, image), torch.autograd.grad(expected, image))


def test_tal_is_zero_for_a_batch_of_one_person(features):
    image, text, identity = features
    loss = losses.tal(image.float(), text.float(), identity * 0)
    assert loss == 0
    assert not torch.autograd.grad(loss, image)[0].any()
