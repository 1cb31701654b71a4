"""Values and gradients of every back end against a literal float64 version."""

import math

import pytest
import torch
from oracles import literal_logits, literal_loss, loss_episodes
from torch.testing import assert_close

import fastproto as fp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's masked lanes
DISTANCES = ["sqeuclidean", "euclidean", "cosine"]


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fills outputs and saved state with NaN, so that whatever a kernel leaves unwritten shows."""

    def poisoning(allocate):
        def allocate_poisoned(*arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

        return allocate_poisoned

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))


def with_gradients(function, *inputs):
    """Return the output and the gradients of a fixed random mix of its finite entries."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    weights = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    weights = weights.bfloat16().to(output) * output.isfinite()
    return output.detach(), *torch.autograd.grad(output, leaves, weights)


def assert_same(ours, literal, *inputs, tolerance=3e-6):
    expected = with_gradients(literal, *(x.double() for x in inputs))
    for got, want in zip(with_gradients(ours, *inputs), expected, strict=True):
        scale = want[want.isfinite()].abs().max().item()
        rounding = torch.finfo(got.dtype).eps
        assert_close(got.double(), want, rtol=rounding, atol=tolerance * scale)


def padded_batch(device, dtype=torch.float32):
    support, labels, query, asked = loss_episodes(3, dtype=dtype)
    labels[0, labels[0] == 2], asked[0, asked[0] == 2] = -100, -100  # a class with no support
    asked[1, 4:] = -100
    labels[2], asked[2] = -100, -100
    return [x.to(device) for x in (support, labels, query, asked)]


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_with_padding_and_a_learned_temperature(device, distance, reduction):
    support, labels, query, asked = padded_batch(device)
    options = {"ways": 4, "distance": distance, "reduction": reduction}
    assert_same(
        lambda s, q, t: fp.prototypical_loss(s, labels, q, asked, temperature=t, **options),
        lambda s, q, t: literal_loss(s, labels, q, asked, temperature=t, **options),
        support,
        query,
        torch.tensor(0.7, device=device),
    )


@pytest.mark.parametrize("distance", DISTANCES)
def test_logits(device, distance):
    support, labels, query, _ = padded_batch(device)
    options = {"ways": 5, "distance": distance}
    assert_same(
        lambda s, q, t: fp.prototypical_logits(s, labels, q, temperature=t, **options),
        lambda s, q, t: literal_logits(s, labels, q, temperature=t, **options),
        support,
        query,
        torch.tensor([1.3], device=device),
    )


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
def test_prototypes(device, dtype):
    support, labels, _, _ = padded_batch(device, dtype)

    def literal(rows):
        member = (labels[:, None] == torch.arange(4, device=device)[:, None]).double()
        return member @ rows / member.sum(2, keepdim=True).clamp(min=1)

    assert fp.prototypes(support, labels, ways=4).dtype == dtype
    assert_same(lambda rows: fp.prototypes(rows, labels, ways=4), literal, support)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_types(device, distance, dtype):
    support, labels, query, asked = (x.to(device) for x in loss_episodes(dim=37, dtype=dtype))
    options = {"ways": 4, "distance": distance}
    loss = fp.prototypical_loss(support, labels, query, asked, **options)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert_same(
        lambda s, q: fp.prototypical_loss(s, labels, q, asked, **options),
        lambda s, q: literal_loss(s, labels, q, asked, **options),
        support,
        query,
        tolerance=1e-14 if dtype == torch.double else 3e-6,
    )


# batch, ways, supports, queries, dim
@pytest.mark.parametrize(
    "shape", [(None, 2, 2, 1, 1), (1, 7, 40, 35, 300), (None, 70, 75, 20, 16), (2, 8, 8, 50, 67)]
)
def test_shapes_and_accuracy(device, shape):
    support, labels, query, asked = (x.to(device) for x in loss_episodes(*shape))
    assert_same(
        lambda s, q: fp.prototypical_loss(s, labels, q, asked, ways=shape[1]),
        lambda s, q: literal_loss(s, labels, q, asked, shape[1]),
        support,
        query,
    )
    _, accuracy = fp.prototypical_loss(support, labels, query, asked, return_accuracy=True)
    predictions = literal_logits(support, labels, query, shape[1]).argmax(-1)
    assert accuracy.item() == pytest.approx((predictions == asked).double().mean().item())


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("shape", [(None, 200, 450, 300, 777), (40, 5, 25, 75, 640)])
@pytest.mark.not_simulated
def test_large_shapes(hardware, shape, distance):
    support, labels, query, asked = (x.to(hardware) for x in loss_episodes(*shape))
    assert_same(
        lambda s, q: fp.prototypical_loss(s, labels, q, asked, distance=distance),
        lambda s, q: literal_loss(s, labels, q, asked, shape[1], distance=distance),
        support,
        query,
    )


@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_can_be_asked_for_alone(device, wanted):
    support, labels, query, asked = padded_batch(device)
    inputs = [support, query, torch.tensor(2.0, device=device)]

    def loss(s, q, t):
        return fp.prototypical_loss(s, labels, q, asked, ways=4, temperature=t)

    together = with_gradients(loss, *inputs)[1 + wanted]
    alone = with_gradients(
        lambda x: loss(*inputs[:wanted], x, *inputs[wanted + 1 :]), inputs[wanted]
    )
    assert torch.equal(alone[1], together)


def test_padding_is_never_read(device):
    support, labels, query, asked = padded_batch(device)

    def loss(s, q):
        return fp.prototypical_loss(s, labels, q, asked, ways=4)

    clean = with_gradients(loss, support, query)
    support[labels == -100], query[asked == -100] = math.nan, math.inf
    assert all(map(torch.equal, with_gradients(loss, support, query), clean))
    assert fp.prototypical_loss(support, labels, query, asked * 0 - 100, ways=4) == 0


def test_strided_inputs(device):
    support, labels, query, asked = (x.to(device) for x in loss_episodes(3, queries=9))
    for view in (
        lambda x: x[:, :, 2:9],
        lambda x: x[:, :, ::2],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x[:1].expand(3, -1, -1),
    ):
        assert_same(
            lambda s, q, v=view: fp.prototypical_loss(
                v(s), labels.int(), v(q), asked.T.contiguous().T
            ),
            lambda s, q, v=view: literal_loss(v(s), labels, v(q), asked, 4),
            support,
            query,
        )


def test_any_integer_labels(device):
    support, labels, query, asked = padded_batch(device)
    names = torch.tensor([[-500, -3, 7, 2**40], [0, 7, 8, 99], [1, 2, 3, 4]], device=device)
    renamed = [x.where(x < 0, names.gather(1, x.clamp(min=0))) for x in (labels, asked)]
    assert_close(
        fp.prototypical_loss(support, renamed[0], query, renamed[1]),
        fp.prototypical_loss(support, labels, query, asked, ways=4),
    )
    logits = fp.prototypical_logits(support, renamed[0], query)
    assert_close(
        logits[0], fp.prototypical_logits(support, labels, query, ways=4)[0][:, [0, 1, 3, 2]]
    )
    assert_close(logits[1], fp.prototypical_logits(support[1], renamed[0][1], query[1]))


def plain_loss(support, query, asked):
    means = support.mean(2)
    logits = 2 * query @ means.mT - means.square().sum(2)[:, None]
    return torch.nn.functional.cross_entropy(logits.mT, asked, reduction="none")


@pytest.mark.parametrize(("offset", "allowed"), [(0, 2), (100, 0.01)])
@pytest.mark.parametrize(("ways", "shots", "dim"), [(20, 5, 1600), (60, 1, 64), (5, 5, 640)])
@pytest.mark.not_simulated
def test_errors_beside_those_of_plain_float32(hardware, ways, shots, dim, offset, allowed):
    generator = torch.Generator().manual_seed(0)
    support, query = (
        (0.1 * torch.randn(9, *shape, dim, generator=generator) + offset).to(hardware)
        for shape in ((ways, shots), (ways * 5,))
    )
    labels, asked = (torch.arange(ways * n, device=hardware).expand(9, -1) // n for n in (shots, 5))
    truth = with_gradients(
        lambda s, q: literal_loss(s.flatten(1, 2), labels, q, asked, ways, "none"),
        support.double(),
        query.double(),
    )
    plain = with_gradients(lambda s, q: plain_loss(s, q, asked), support, query)
    fused = with_gradients(
        lambda s, q: fp.prototypical_loss(s.flatten(1, 2), labels, q, asked, reduction="none"),
        support,
        query,
    )
    for ours, theirs, exact in zip(fused, plain, truth, strict=True):
        errors = [(x - exact).flatten(1).norm(dim=1).median() for x in (ours, theirs)]
        assert errors[0] <= allowed * errors[1]


@pytest.mark.parametrize("shots", [1, 3])
def test_a_query_on_its_prototype_has_a_finite_gradient(device, shots):
    query = loss_episodes(queries=3, dim=20)[2].to(device)
    asked = torch.arange(3, device=device)

    def logits(s, q):
        return fp.prototypical_logits(s, asked.repeat(shots), q, distance="euclidean")

    output, *gradients = with_gradients(logits, query.repeat(shots, 1), query)
    assert output.diagonal().abs().max() <= (1e-6 if shots == 3 else 0)
    assert all(gradient.abs().max() < 3 for gradient in gradients)


def test_close_points_far_from_the_origin(device):
    support = torch.tensor([[512695.0], [0.0], [7.0]], device=device)
    labels, query = torch.arange(3, device=device), support[:1] + 109
    assert fp.prototypical_logits(support, labels, query, distance="euclidean")[0, 0] == -109


def test_an_outlier_support_leaves_the_other_classes_alone(hardware):
    support, labels, query, _ = (x.to(hardware) for x in loss_episodes())
    support[0] *= 1e6
    expected = literal_logits(support, labels, query, 4).float()
    assert_close(fp.prototypical_logits(support, labels, query), expected)


def test_float16_distances_that_overflow_float16(device):
    support, query = (torch.tensor(x, device=device).half() for x in ([[0], [600]], [[299]]))
    labels = torch.arange(2, device=device)
    assert fp.prototypical_loss(support, labels, query, labels[1:]) == 301**2 - 299**2


def test_ties_go_to_the_first_class(device):
    rows, labels = torch.ones(4, 3, device=device), torch.arange(4, device=device)
    loss, accuracy = fp.prototypical_loss(rows, labels, rows, labels, return_accuracy=True)
    assert (loss.item(), accuracy.item()) == pytest.approx((math.log(4), 0.25))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", [0, 2])
def test_features_that_are_not_finite_show_in_the_loss(device, value, where):
    arguments = [x.to(device) for x in loss_episodes(dtype=torch.half)]
    arguments[where][1, 2] = value
    assert not fp.prototypical_loss(*arguments).isfinite()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_narrowing_rounds_as_torch_does(device, dtype):
    if (
        device.type == "cpu"
        and dtype == torch.bfloat16
        and fp.kernels.backend_for(device).name == "Triton"
    ):
        pytest.skip("the interpreter truncates to bfloat16")
    bits = torch.randint(-(2**15), 2**15, (2, 1001), generator=torch.Generator().manual_seed(0))
    rows = bits.short().view(dtype).nan_to_num().float().clamp(-1e30, 1e30).to(device, dtype)
    means = fp.prototypes(rows, torch.zeros(2, dtype=torch.long, device=device))
    normal = rows.float().abs().amin(0) > 1e-30
    assert torch.equal(means[0, normal], (rows.float().sum(0) / 2).to(dtype)[normal])
