"""Each drop-in against the meaning of the call that it replaces."""

import random

import pytest
import torch
from oracles import literal_logits, literal_loss, loss_episodes
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from fastproto.compat import easyfsl, learn2learn, orobix, torchmeta


def episodes_on(device, *shape):
    return (x.to(device) for x in loss_episodes(*shape, dtype=torch.double))


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none"}, {"label_smoothing": 0.1}, {"ignore_index": 1}]
)
def test_torchmeta(hardware, options):
    support, labels, query, asked = episodes_on(hardware, 3)
    means = torchmeta.get_prototypes(support.requires_grad_(), labels, 5)
    assert not means[:, 4].any()
    logits = literal_logits(support, labels, query, 4)
    logits = torch.cat([logits, -query.square().sum(2, keepdim=True)], 2)  # the zero prototype
    losses = (
        torchmeta.prototypical_loss(means, query, asked, **options),
        cross_entropy(logits.mT, asked, **options),
    )
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss.sum(), support) for loss in losses))


def test_torchmeta_refuses_a_label_out_of_range():
    support, labels, _, _ = loss_episodes(3)
    with pytest.raises(ValueError, match="holds 3"):
        torchmeta.get_prototypes(support, labels, 3)


def test_torchmeta_counts(hardware):
    targets = torch.tensor([[0, 2, 2], [1, 1, -100]], device=hardware)
    assert torchmeta.get_num_samples(targets, 4).tolist() == [[1, 0, 2, 0], [0, 2, 0, 0]]
    assert torchmeta.get_num_samples(targets, 4, torch.half).dtype == torch.half


def test_squared_distances(hardware):
    x, _, y, _ = episodes_on(hardware)
    expected = (x[:, None] - y).square().sum(2)
    assert_close(orobix.euclidean_dist(x, y), expected)
    assert_close(learn2learn.PrototypicalClassifier.euclidean_distance(y, x), expected)


def test_orobix(hardware):
    rows, slots, _, _ = episodes_on(hardware, None, 4, 22)
    target = torch.tensor([-100, 0, 7, 900], device=hardware)[slots]
    seen = (slots[:, None] == slots).tril().sum(1)
    parts = rows.requires_grad_()[seen <= 2], slots[seen <= 2], rows[seen > 2], slots[seen > 2]
    loss, accuracy = orobix.PrototypicalLoss(2)(rows, target)
    expected = literal_loss(*parts, 4)
    assert_close(loss, expected)
    assert_close(accuracy, (literal_logits(*parts[:3], 4).argmax(1) == parts[3]).double().mean())
    assert_close(torch.autograd.grad(loss, rows), torch.autograd.grad(expected, rows))
    with pytest.raises(ValueError, match="n_support=5 leaves no query"):
        orobix.prototypical_loss(rows, target, 5)


def test_easyfsl_model(hardware):
    support, labels, query, _ = episodes_on(hardware)
    centre = support.mean(0)
    model = easyfsl.PrototypicalNetworks(torch.nn.Tanh(), False, centre, 1)
    model.process_support_set(support, labels)
    features = [normalize(x.tanh() - centre, p=1) for x in (support, query)]
    expected = literal_logits(features[0], labels, features[1], 4, "euclidean")
    assert_close(model(query), expected)
    assert_close(model.support_features, features[0])
    assert model.prototypes.shape == (4, 11)
    assert not model.is_transductive()
    model.use_softmax = True
    assert_close(model(query), expected.softmax(1))


def test_a_method_written_for_easyfsl(hardware):
    class SimpleShot(easyfsl.FewShotClassifier):
        def forward(self, images):
            scores = self.cosine_distance_to_prototypes(self.compute_features(images))
            return self.softmax_if_specified(scores, temperature=10)

    support, labels, query, _ = episodes_on(hardware)
    means = torch.stack([support[labels == way].mean(0) for way in range(4)])
    model = SimpleShot(use_softmax=True)
    model.compute_prototypes_and_store_support_set(support, labels)
    assert_close(model(query), (10 * normalize(query) @ normalize(means).T).softmax(1))
    assert_close(model.l2_distance_to_prototypes(query), -(query[:, None] - means).norm(dim=2))
    for module in (easyfsl, learn2learn):  # of feature maps too
        assert_close(module.compute_prototypes(support[..., None], labels), means[..., None])
    with pytest.raises(ValueError, match=r"features \[n, D\]"):
        model.process_support_set(support[..., None], labels)


class Numbers(torch.utils.data.Dataset):
    def __getitem__(self, item):
        return torch.tensor([item]), item % 7 * 10

    def get_labels(self):
        return [item % 7 * 10 for item in range(70)]


def test_easyfsl_sampler():
    sampler = easyfsl.TaskSampler(Numbers(), n_way=3, n_shot=2, n_query=4, n_tasks=5)
    loader = torch.utils.data.DataLoader(
        Numbers(), batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
    )
    assert len(loader) == 5
    for support, support_labels, query, query_labels, classes in loader:
        assert (support.shape, query.shape) == ((6, 1), (12, 1))
        for items, labels in ((support, support_labels), (query, query_labels)):
            assert torch.equal(items[:, 0] % 7 * 10, torch.tensor(classes)[labels])
    random.seed(1)
    first, second = list(sampler), list(sampler)
    random.seed(1)
    assert list(sampler) == first != second


def test_easyfsl_sampler_follows_its_attributes():
    sampler = easyfsl.TaskSampler(Numbers(), n_way=3, n_shot=2, n_query=4, n_tasks=5)
    assert sampler.items_per_label == {10 * c: list(range(c, 70, 7)) for c in range(7)}
    sampler.n_way, sampler.n_shot, sampler.n_tasks = 2, 1, 8
    sampler.items_per_label = {c: sampler.items_per_label[c][:5] for c in (10, 30)}
    tasks = [sampler.episodic_collate_fn([Numbers()[i] for i in task]) for task in sampler]
    assert len(tasks) == 8
    for support, labels, query, _, classes in tasks:
        assert (support[:, 0] % 7 * 10).tolist() == [classes[label] for label in labels]
        assert sorted(torch.cat([support, query])[:, 0]) == sorted(
            [*range(1, 35, 7), *range(3, 35, 7)]
        )


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "callable"])
def test_learn2learn(hardware, distance, normalised):
    support, labels, query, _ = episodes_on(hardware)
    means = torch.stack([support[labels == way].mean(0) for way in range(4)])
    p, q = (x / (x.norm(dim=1, keepdim=True) + 1e-8) if normalised else x for x in (means, query))
    expected = {
        "euclidean": -torch.cdist(q, p).square(),
        "cosine": normalize(q) @ normalize(p).T,
        "callable": -torch.cdist(q, p, 1),
    }[distance]
    given = (lambda p, q: torch.cdist(q, p, 1)) if distance == "callable" else distance
    model = learn2learn.PrototypicalClassifier(support, labels * 7 - 3, given, normalised)
    assert_close(model(query), expected)
    assert_close(model.fit_(support, labels), normalize(p) if distance == "cosine" else p)
    unit = learn2learn.PrototypicalClassifier.normalize(query) if model.normalize else query
    assert_close(-model.distance(model.prototypes, unit), expected)
