"""How sure to be, and what to turn away, from rows that the model was fitted without."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.classifier.predictor import Predictor
from fastproto.utils.checks import real_number

MOST_ROWS = 2048  # of evidence; little is fitted to it
_RIVALS = 32  # that a row keeps exactly; as many more stand for all the rest
_PROBES = 64
_USUAL_TEMPERATURE = 1.3  # over the spread of the logits, at one row a class


class Evidence(NamedTuple):
    """Rows that were held out, on the host. Its size does not grow with the classes."""

    gaps: Tensor  # [n, 2 * _RIVALS], a row's own logit less a rival's; inf where there is none
    copies: Tensor  # [n], the classes that each gap of the second half stands for
    novelty: Tensor  # [n]

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, novelty: Tensor) -> Self:
        """Return the evidence of `logits` [n, C] for rows of the classes `labels` [n]."""
        logits = logits.double()
        gaps = (logits.gather(1, labels[:, None]) - logits).scatter_(1, labels[:, None], math.inf)
        return cls.from_gaps(gaps, novelty)

    @classmethod
    def from_gaps(cls, gaps: Tensor, novelty: Tensor) -> Self:
        gaps = gaps.nan_to_num(math.inf, math.inf, -math.inf)
        nearest, places = gaps.topk(min(_RIVALS, gaps.shape[1]), largest=False)
        rest = gaps.scatter(1, places, math.inf)[:, :: math.ceil(gaps.shape[1] / _RIVALS)]
        halves = [pad(x, (0, _RIVALS - x.shape[1]), value=math.inf) for x in (nearest, rest)]
        copies = gaps.new_full((len(gaps),), gaps.shape[1] / rest.shape[1])
        return cls(torch.cat(halves, 1).cpu(), copies.cpu(), novelty.double().cpu())

    @classmethod
    def joined(cls, parts: Iterable["Evidence"]) -> Self:
        empty = torch.empty(0, 2 * _RIVALS, dtype=torch.float64, device="cpu")
        return cls(*map(torch.cat, zip((empty, empty[:, 0], empty[:, 0]), *parts, strict=True)))


def held_out(predictor: Predictor, rows: Tensor, labels: np.ndarray) -> Evidence:
    """Return the evidence of rows that `predictor` was fitted without."""
    truth = torch.from_numpy(labels).to(rows.device)
    return Evidence.joined(
        Evidence.of(predictor.logits(table), truth[span], predictor.novelty(table))
        for span, table in predictor.chunks(rows)
    )


class Calibration(NamedTuple):
    temperature: float  # divides the logits
    accuracy: float | None  # on the rows held out; None if there were none
    novelties: Sequence[float]  # of those rows, in order

    @classmethod
    def of(cls, evidence: Evidence, by_log_loss: bool = False) -> Self | None:
        """Return what the evidence says, or None if it says nothing.

        With many classes, the temperature of least log loss is a little too sure, and the one that
        matches the accuracy is noisy. Unless `by_log_loss`, the result lies between the two.
        """
        has_rival = evidence.gaps[:, 0].isfinite()
        gaps, copies, _ = (x[has_rival] for x in evidence)
        if not gaps[:, 0].any():
            return None
        # A tie among t classes is won once in t times.
        wins = (gaps[:, 0] >= 0) / (1 + (gaps[:, :_RIVALS] == 0).sum(1))
        novelties = evidence.novelty[evidence.novelty.isfinite()].sort().values.tolist()
        accuracy = wins.double().mean().item()
        first, second = _temperatures(gaps, copies, accuracy)
        return cls(first if by_log_loss else math.sqrt(first * second), accuracy, novelties)

    def threshold(self, share: float) -> float:
        """Return the novelty that about `share` of new rows of the known classes would exceed."""
        if not self.novelties:
            raise ValueError(
                "reject is calibrated on rows that are left out of their class, so it needs a "
                "class with two different rows"
            )
        count = len(self.novelties)
        return self.novelties[min(math.ceil((count + 1) * (1 - share)), count) - 1]


def checked_share(reject: float | None) -> float | None:
    if reject is not None and real_number("reject", reject) >= 1:
        raise ValueError(f"reject is a share of the rows, such as 0.05, not {reject}")
    return None if reject is None else float(reject)


def _temperatures(gaps: Tensor, copies: Tensor, accuracy: float) -> tuple[float, float]:
    """Return the temperature of least log loss, and that at which confidence equals accuracy."""
    count, scale = len(gaps), gaps[:, 0].abs().mean().item()
    # Platt's prior: one row in n + 2 belongs to its nearest rival. So with no mistakes among the
    # rows, the answer is as sure as their number allows, and no surer.
    expected_gap = gaps[:, 0].sum().item() / scale / (count + 2)
    expected_top = (accuracy * count + 0.5) / (count + 1)
    gaps = pad(gaps / scale, (1, 0)).clamp_(-1e12, 1e12).float()  # first, the row's own class
    weights = torch.zeros_like(gaps)
    weights[:, -_RIVALS:] = copies.log()[:, None]

    def search(is_too_flat: Callable[[Tensor], Tensor]) -> float:
        low, high = math.log(1e-3), math.log(1e5)  # of scale / temperature
        for _ in range(20):
            middle = (low + high) / 2
            probabilities = weights.sub(gaps, alpha=math.exp(middle)).softmax(1)
            low, high = (middle, high) if is_too_flat(probabilities) else (low, middle)
        return scale / math.exp(low)

    return (
        search(lambda p: p.mul_(gaps).sum(1).double().sum() > expected_gap),
        search(lambda p: p[:, :2].amax(1).mean() < expected_top),
    )


def mixtures(rows: Tensor) -> Tensor:
    """Return random rows with the mean and covariance of these, which no model was fitted on."""
    mean, offsets = _centred_sample(rows)
    shares = np.random.default_rng(0).standard_normal((_PROBES, len(offsets))) / len(offsets) ** 0.5
    return mean + torch.from_numpy(shares).to(offsets) @ offsets


def logit_spread(predictor: Predictor, probes: Tensor) -> float:
    """Return how much the differences between a row's logits vary from row to row."""
    places = predictor.places.tolist()
    logits = torch.cat(
        [predictor.logits(table)[:, places] for _, table in predictor.chunks(probes)]
    )
    logits = logits - logits.mean(0)
    spread = (logits - logits.mean(1, keepdim=True)).std().item()
    return spread if 0 < spread < math.inf else 1.0


def guess(predictor: Predictor, rows: Tensor) -> Calibration:
    """Return the temperature that is usual for the logits' scale, given only the training rows.

    Random signs take those rows out of their own span, where a head is surer than on new ones.
    """
    mean, offsets = _centred_sample(rows)
    offsets = offsets.repeat(math.ceil(_PROBES / len(offsets)), 1)
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], offsets.shape))
    spread = logit_spread(predictor, mean + offsets * signs.to(offsets))
    return Calibration(_USUAL_TEMPERATURE * spread, None, [])


def _centred_sample(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows[:: math.ceil(len(rows) / MOST_ROWS)].double()
    return rows.mean(0), rows - rows.mean(0)
