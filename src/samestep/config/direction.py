"""Whether a lower or a higher score is better, as far as a metric's name tells."""

import re

_WORDS = {
    "min": "bpb bpc cer ece eer err error errors fid kid kl lpips mae mape mse nll nmse perplexity ppl rmse smape wer",
    "max": "acc accuracy ap auc auprc auroc bleu correlation dice f1 hits iou map mcc minp miou mrr ndcg pearson "
    "precision psnr r1 r10 r2 r5 recall reward rouge spearman ssim",
}


def mode_of(metric: object) -> str | None:
    """ "min" or "max", or None if the name does not tell.

    >>> [mode_of(name) for name in ("top1_accuracy", "photos/mAP", "dice_loss", "top1", "neg_mse")]
    ['max', 'max', 'min', None, None]
    """
    words = set(re.split(r"[^a-z0-9]+", str(metric).rpartition("/")[2].lower()))
    modes = [mode for mode, known in _WORDS.items() if words & set(known.split())]
    if words & {"neg", "negative", "drop", "gap", "std"}:  # these may turn a metric round
        return None
    if "loss" in words:
        return "min"
    return modes[0] if len(modes) == 1 else None


def default_mode(metric: object, split: object) -> str:
    """`best.mode`, unless a config or the command sets it. With no split, nothing is chosen."""
    mode = mode_of(metric) if metric else "min"
    if mode is None and split:
        raise ValueError(f"the name {metric} does not tell whether min or max is better")
    return mode or "min"
