"""Queries that a transform or the supports have seen are refused; chance duplicates pass."""

import numpy as np
import pytest
import torch
from oracles import make_bank
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.preprocessing import normalize, scale

import fastproto as fp
from fastproto.transforms.leaks import fitted_share

BANK, BASE = make_bank(), make_bank(12, seed=1)
NOISE = np.random.default_rng(0).standard_normal((150, 128), np.float32)
LABELS = np.arange(150) % 5
FITTED_ON = "tested on rows that it was fitted on"
COPIES = {
    "exact": lambda x: x.copy(),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: torch.from_numpy(x).bfloat16().float().numpy(),
    "two decimals": lambda x: x.round(2),
    "tripled": lambda x: 3 * x,
    "unit float16": lambda x: normalize(x).astype(np.float16),
}


def test_fitting_on_the_rows_under_test_is_refused(hardware, tmp_path):
    bank = BANK.half().to(hardware)
    fp.Chain("l2+lda").fit(bank).save(tmp_path / "leaky")
    for options in [
        {"transform": "lda", "base": bank},
        {"transform": "center", "base": bank.double().flip(0, 1).cpu()},
        {"transform": "l2+est", "base": torch.cat([BASE, bank[:1].cpu()])},
        {"transform": "pca", "base": bank[:2, :3]},
        {"transform": fp.LDA().fit(bank)},
        {"transform": fp.Transform.load(tmp_path / "leaky") + "l2"},
        {"transform": [fp.L2(), fp.EST().fit(fp.L2()(bank))]},
        {"transform": fp.L2() + fp.LDA().fit(bank)},
        {"transform": fp.Center().fit(BASE) + fp.LDA().fit(bank)},
        {"transform": fp.PCA(9).fit(BASE) + fp.LDA().fit(fp.PCA(9).fit(BASE)(bank))},
    ]:
        with pytest.raises(ValueError, match=FITTED_ON):
            fp.evaluate(bank, episodes=5, **options)
        with pytest.raises(ValueError, match=FITTED_ON):
            fp.compare(bank, methods=["none", options["transform"]], base=options.get("base"))


@pytest.mark.parametrize("split", ["train", "all"])
def test_testing_on_the_train_classes_is_refused(split):
    bank = fp.FeatureBank(BANK, split={c: "train" if c < 5 else "test" for c in range(8)})
    with pytest.raises(ValueError, match=FITTED_ON):
        fp.evaluate(bank, transform="est", split=split)


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("offset", [0, 3])
def test_copies_are_known_after_rounding_and_rescaling(tmp_path, kind, offset):
    rows = NOISE + offset
    copy = COPIES[kind](rows)
    fp.LDA().fit(copy[:90], LABELS[:90]).save(tmp_path / "lda")
    for options in [{"base": (copy, LABELS)}, {"transform": fp.Transform.load(tmp_path / "lda")}]:
        with pytest.raises(ValueError, match=FITTED_ON):
            fp.evaluate(rows, LABELS, **{"transform": "lda"} | options)
    with pytest.raises(ValueError, match="query pool holds rows of the features"):
        fp.evaluate(rows, LABELS, query_pool=(copy[::-1][:70].copy(), LABELS[::-1][:70]))


def test_a_base_with_standardised_columns_is_known():
    rows = NOISE * np.arange(1, 129) + 40
    with pytest.raises(ValueError, match=FITTED_ON):
        fp.evaluate(rows, LABELS, transform="lda", base=(scale(rows), LABELS))


def test_rows_that_occur_five_times():
    rows, labels, groups = np.tile(NOISE, (5, 1)), np.tile(LABELS, 5), np.arange(750) % 150
    with pytest.raises(ValueError, match=r"occur more than once.*77% are copies.*groups="):
        fp.evaluate(rows, labels)
    with pytest.raises(ValueError, match=FITTED_ON):
        fp.evaluate(rows, labels, groups=groups, transform=fp.LDA().fit(rows, labels))
    assert fp.evaluate(rows, labels, groups=groups, episodes=200).average < 0.25


def test_copies_that_are_rounded_few_or_only_in_some_classes():
    twice, oversampled = np.r_[0:150, 0:150], np.r_[np.flatnonzero(LABELS < 3), [3, 4, 8, 9] * 15]
    jitter = 1e-6 * np.random.default_rng(0).normal(size=NOISE[twice].shape)
    for rows, chosen in [
        (NOISE[twice] + jitter, twice),
        (np.r_[NOISE, NOISE.astype(np.float16)], twice),
        (NOISE[:10].repeat(10, 0), np.arange(10).repeat(10)),
        (NOISE[np.r_[oversampled, [13, 14] * 15]], np.r_[oversampled, [13, 14] * 15]),
    ]:
        with pytest.raises(ValueError, match="occur more than once"):
            fp.evaluate(rows, LABELS[chosen])


@pytest.mark.parametrize("spread", [0, 1e-4])
def test_tight_classes_are_no_copies(spread):
    rows = (NOISE[LABELS] + spread * NOISE).astype(np.float32)
    assert fp.evaluate(rows, LABELS, episodes=5).average == 1


def test_a_pool_may_repeat_a_few_percent_of_the_features():
    rows, labels = np.random.default_rng(0).normal(size=(780, 16)), np.arange(780) % 5
    pool = rows[385:], labels[385:]
    assert fp.evaluate(rows[:400], labels[:400], query_pool=pool, episodes=100).average < 0.25
    with pytest.raises(ValueError, match="query pool holds"):
        fp.evaluate(rows[:415], labels[:415], query_pool=pool)


def test_a_part_of_a_big_bank_is_found_from_samples():
    rows, labels = np.random.default_rng(1).normal(size=(60_000, 16)), np.arange(60_000) % 5
    first, second = rows[:30_000], rows[27_000:57_000].astype(np.float16)
    share = fitted_share(fp.Center().fit(first), fp.FeatureBank(second, labels[:30_000]))
    assert 0.06 < share < 0.13
    with pytest.raises(ValueError, match="query pool holds"):
        fp.evaluate(first, labels[:30_000], query_pool=(second, labels[:30_000]))


def test_chance_duplicates_are_no_leak():
    bank, base = BANK.clone(), BASE.clone()
    base[0, :5] = bank[1, :5]
    base[:, -4:] = bank[:, -4:] = 0
    assert fp.evaluate(bank, transform="lda", base=base, episodes=5).method == "lda"


def unlike_rows():
    random = np.random.default_rng(2)
    yield from (load(return_X_y=True) for load in (load_breast_cancer, load_digits, load_iris))
    for count in (12, 200, 6000):
        labels = np.arange(count) // 2 % 2
        for dim in (1, 2, 4, 8, 64):
            rows = random.normal(size=(count, dim))
            yield from ((x, labels) for x in (rows, rows + 1e3, rows.cumsum(1) ** 9))
            yield rows[:, :1] + np.linspace(3, 9, dim), labels  # on one line
            if count > 12:
                yield from ((x, labels) for x in (rows > 0, rows > 2, rows.round()))


def test_narrow_offset_or_discrete_features_are_no_leak():
    for rows, labels in unlike_rows():
        rows = np.asarray(rows, np.float64)
        first, second = (rows[::2], labels[::2]), (rows[1::2], labels[1::2])
        assert fitted_share(fp.Center().fit(*first), fp.FeatureBank(*second)) == 0, rows[0]
        fp.evaluate(*first, query_pool=second, episodes=1, shots=1)
        fp.evaluate(rows, labels, episodes=1, shots=1)
