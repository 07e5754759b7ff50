"""The shipped samplers."""

import math

import numpy as np
from numpy.typing import ArrayLike

from samestep.data.plan import Plan, Sampler, require_room
from samestep.errors import UserError
from samestep.system.devices.seeding import generator


class SequentialSampler(Sampler):
    """Every sample once, in file order.

    >>> SequentialSampler(size=5, batch_size=3).plan(turn=0)[1]
    array([3, 4])
    """

    def __init__(self, size: int, batch_size: int, drop_last: bool = False, seed: int = 0) -> None:
        self.size, self.batch_size, self.drop_last, self.seed = size, batch_size, drop_last, seed
        if not isinstance(drop_last, bool):
            raise UserError(f"sampler.drop_last={drop_last!r} must be true or false.")
        if drop_last and size < batch_size:
            raise UserError(
                f"sampler.drop_last=true leaves no batch: there are {size} samples and "
                f"loader.batch_size={batch_size}. Lower the batch size or keep the last batch."
            )

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else math.ceil(self.size / self.batch_size)

    def order(self, turn: int) -> np.ndarray:
        return np.arange(self.size)

    def plan(self, turn: int) -> Plan:
        return Plan.cut(self.order(turn), self.batch_size, len(self))


class RandomSampler(SequentialSampler):
    """Every sample once, shuffled anew in each turn.

    >>> sorted(RandomSampler(size=5, batch_size=3).plan(turn=0).indices.tolist())
    [0, 1, 2, 3, 4]
    """

    def order(self, turn: int) -> np.ndarray:
        return generator(self.seed, "order", turn).permutation(self.size)


class WeightedSampler(SequentialSampler):
    """Draws with replacement, by `weights` or else so that all `labels` are equally likely.

    >>> WeightedSampler(size=3, batch_size=3, weights=[0, 0, 1]).plan(turn=0)[0]
    array([2, 2, 2])
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        weights: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        num_samples: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        if num_samples is not None and not (isinstance(num_samples, int) and num_samples >= 1):
            raise UserError(
                f"sampler.num_samples={num_samples} must be a whole number from 1, or null for the set's size."
            )
        require_room(num_samples or 0, 24, f"sampler.num_samples={num_samples}")
        super().__init__(num_samples or size, batch_size, drop_last, seed)
        if weights is None:
            if labels is None:
                raise UserError(
                    "sampler=weighted needs a data set with `weights` or `labels`, and this one has neither. "
                    "Use sampler=random."
                )
            _, inverse, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
            weights = 1 / counts[inverse]
        weights = np.asarray(weights, np.float64)
        usable = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
        if weights.shape != (size,) or not usable:
            raise UserError(
                f"sampler.weights must be {size} finite numbers, one per sample, none negative and not all 0. "
                f"Got {np.array2string(weights, threshold=8)}."
            )
        self.shares = weights / weights.sum()

    def order(self, turn: int) -> np.ndarray:
        rng = generator(self.seed, "order", turn)
        # Draw how often each sample comes, then shuffle. That takes linear time, unlike a search per draw.
        counts = rng.multinomial(self.size, self.shares)
        return rng.permutation(np.repeat(np.arange(len(counts)), counts))


class IdentitySampler(Sampler):
    """Batches of P distinct identities with K = `num_instances` samples each.

    Each identity's samples are shuffled and cut into groups of K, and the remainder waits for another turn.
    One with fewer than K repeats its samples to fill a group. A plan has as many batches as these groups
    allow.

    >>> labels = np.array([7, 7, 8, 8, 9, 9])
    >>> batch = IdentitySampler(labels, batch_size=4, num_instances=2).plan(turn=0)[0]
    >>> np.unique(labels[batch], return_counts=True)[1]
    array([2, 2])
    """

    def __init__(
        self, labels: ArrayLike | None, batch_size: int, num_instances: int = 4, seed: int = 0
    ) -> None:
        if labels is None:
            raise UserError(
                "sampler=identity needs a data set with `labels`, and this one has none. Use sampler=random."
            )
        if not isinstance(num_instances, int) or num_instances < 1 or batch_size % num_instances:
            raise UserError(
                f"loader.batch_size={batch_size} must be a multiple of sampler.num_instances={num_instances}, "
                "a whole number from 1. Change one of them."
            )
        self.labels, self.seed = np.asarray(labels), seed
        self.k, self.p = num_instances, batch_size // num_instances
        by_label = np.argsort(self.labels, kind="stable")
        _, firsts, sizes = np.unique(self.labels[by_label], return_index=True, return_counts=True)
        if len(sizes) < self.p:
            raise UserError(
                f"loader.batch_size={batch_size} with sampler.num_instances={self.k} needs {self.p} identities "
                f"per batch, and the training split has {len(sizes)}. Lower loader.batch_size to "
                f"{len(sizes) * self.k} or less."
            )
        # Identities of one size share a matrix, a row each, so that one call shuffles them all.
        self.members = [by_label[firsts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
        groups = np.maximum(np.sort(sizes) // self.k, 1)
        self.first_group = np.cumsum(groups) - groups
        # An identity can be in each batch only once, so one that outweighs the others is capped.
        self.batches = int(groups.sum()) // self.p
        while (possible := int(np.minimum(groups, self.batches).sum()) // self.p) < self.batches:
            self.batches = possible
        self.groups = np.minimum(groups, self.batches)

    def __len__(self) -> int:
        return self.batches

    def plan(self, turn: int) -> Plan:
        rng = generator(self.seed, "order", turn)
        pieces = []
        for members in self.members:
            size = members.shape[1]
            columns = np.arange(max(size // self.k, 1) * self.k) % size
            pieces.append(rng.permuted(members, axis=1)[:, columns].reshape(-1, self.k))

        # Line the identities' groups up, and cut the line into P lanes. Each batch takes one from each lane.
        identities = rng.permutation(len(self.groups))
        counts = self.groups[identities]
        nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        line = np.repeat(self.first_group[identities], counts) + nth
        grid = np.empty((self.batches, self.p), np.int64)
        order = np.empty(0, np.int64)
        for lane in range(self.p):
            start = lane * self.batches
            # An identity that began in the lane before must avoid the batches that it took there.
            taken = order[len(order) - nth[start] :]
            order = rng.permutation(self.batches)
            if len(taken):
                free = np.flatnonzero(~np.isin(order, taken))
                left = int(np.argmin(np.append(nth[start : start + self.batches], 0)))
                order = np.concatenate([order[free[:left]], rng.permutation(np.delete(order, free[:left]))])
            grid[order, lane] = line[start : start + self.batches]
        return Plan.cut(np.concatenate(pieces)[grid.ravel()].ravel(), self.p * self.k, self.batches)

    def substitutes(self, index: int) -> np.ndarray:
        return np.flatnonzero(self.labels == self.labels[index])
