"""The loss behaves like one of torch's own ops, and refuses bad input."""

import copy
import subprocess
import sys

import pytest
import torch
from oracles import literal_logits, literal_loss, loss_episodes
from torch._inductor import config as inductor_config
from torch.autograd import gradcheck, gradgradcheck
from torch.profiler import profile
from torch.testing import assert_close

import fastproto as fp
from fastproto.kernels import batch as op


def episodes_on(device, *shape, **options):
    support, labels, query, asked = (x.to(device) for x in loss_episodes(*shape, **options))
    return support.requires_grad_(), labels, query.requires_grad_(), asked


@pytest.mark.not_simulated
@pytest.mark.parametrize("mode", range(5))
def test_opcheck(hardware, mode):
    fp.prototypical_loss  # noqa: B018 (registers the op)
    support, labels, query, asked = episodes_on(hardware, 2)
    temperature = torch.tensor(0.5, device=hardware, requires_grad=True)
    rest = (None, None) if mode == op.PROTOTYPES else (query, temperature)
    batch = op.make_batch(
        support, *rest, labels, asked if mode > op.LOGITS else None, 4, mode, mode % 3, 1.0
    )
    torch.library.opcheck(torch.ops.fastproto.prototypical.default, batch[: op.ARGUMENTS])


@pytest.mark.not_simulated
@pytest.mark.parametrize("distance", ["sqeuclidean", "euclidean", "cosine"])
def test_first_and_second_derivatives(hardware, distance):
    support, labels, query, asked = episodes_on(hardware, 2, 3, 5, 3, 4, dtype=torch.double)
    asked[0, 1] = -100
    temperature = torch.tensor(0.8, dtype=torch.double, device=hardware, requires_grad=True)
    for function in (
        lambda s, q, t: fp.prototypical_loss(
            s, labels, q, asked, ways=4, distance=distance, temperature=t
        ),
        lambda s, q, t: fp.prototypical_logits(s, labels, q, distance=distance, temperature=t),
        lambda s, q, t: fp.prototypes(s, labels).square(),
    ):
        inputs = (support, query, temperature)
        assert gradcheck(function, inputs, check_batched_grad=True, check_forward_ad=True)
        assert gradgradcheck(function, inputs)


def test_maml_when_the_query_is_made_from_the_support(hardware):
    inputs, labels, _, _ = episodes_on(hardware, dtype=torch.double)
    start = torch.eye(11, dtype=torch.double, device=hardware, requires_grad=True)

    def meta_gradient(loss):
        def task(weight):
            support = inputs @ weight
            return loss(support, labels, support.tanh(), labels, ways=4)

        (step,) = torch.autograd.grad(task(start), start, create_graph=True)
        return torch.autograd.grad(task(start - 0.5 * step), start)

    assert_close(meta_gradient(fp.prototypical_loss), meta_gradient(literal_loss))


def test_torch_func(hardware):
    support, labels, query, asked = episodes_on(hardware, 3)
    (expected,) = torch.autograd.grad(literal_loss(support, labels, query, asked, 4), support)
    assert_close(torch.func.grad(fp.prototypical_loss)(support, labels, query, asked), expected)
    each = torch.func.vmap(torch.func.grad(fp.prototypical_loss))(
        support, labels, query, asked, ways=4
    )
    assert_close(each / 3, expected)


@pytest.mark.not_simulated
@pytest.mark.parametrize(
    ("backend", "ways", "kernels"),
    [
        ("aot_eager", 4, ""),
        ("aot_eager", None, ""),
        ("inductor", 4, ""),
        ("aot_eager", 4, "reference"),
    ],
)
# A cached graph would keep the saved state's size from whichever version compiled it.
@inductor_config.patch(fx_graph_cache=False)
def test_compiles_as_one_graph(hardware, backend, ways, kernels, monkeypatch):
    monkeypatch.setenv("FASTPROTO_BACKEND", kernels)

    def step(support, labels, query, asked, temperature):
        options = {"ways": ways, "temperature": temperature.exp(), "return_accuracy": True}
        loss, accuracy = fp.prototypical_loss(
            support * 2, labels, query.mT.sin().mT, asked, **options
        )
        logits = fp.prototypical_logits(support, labels, query, ways=4, distance="cosine")
        return loss + logits.mean() + fp.prototypes(support, labels, ways=4).sum(), accuracy

    sizes = (9,) if backend == "inductor" or kernels else (9, 12, 13)  # then the size is symbolic
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    temperature = torch.zeros(1, device=hardware, requires_grad=True)
    for supports in sizes:
        arguments = (*episodes_on(hardware, 2, supports=supports), temperature)
        outputs = [function(*arguments) for function in (compiled, step)]
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(loss, arguments[::2]) for loss, _ in outputs))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(hardware, dtype):
    support, labels, query, asked = episodes_on(hardware)
    layer = torch.nn.Linear(11, 6, device=hardware)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    scaler, before = torch.amp.GradScaler(hardware.type, init_scale=2.0**24), layer.weight.clone()
    for _ in range(12):
        optimiser.zero_grad()
        with torch.autocast(hardware.type, dtype):
            features = layer(support), layer(query)
            loss = fp.prototypical_loss(features[0], labels, features[1], asked, ways=4)
        assert_close(loss, literal_loss(features[0], labels, features[1], asked, 4).float())
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert layer.weight.isfinite().all()
    assert not torch.equal(layer.weight, before)
    assert (scaler.get_scale() < 2**24) == (dtype == torch.half)  # it saw the overflows


@pytest.mark.parametrize("batch", [None, 5])
def test_the_same_bits_for_any_thread_count(hardware, threads, batch):
    support, labels, query, asked = episodes_on(hardware, batch, 20, 100, 300, 500)
    runs = []
    for count in (1, 2, 3):
        threads(count)
        loss = fp.prototypical_loss(support, labels, query, asked, ways=20)
        runs.append((loss, *torch.autograd.grad(loss, (support, query))))
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_a_network_trains_along_the_literal_curve(hardware):
    def curve(loss):
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.Linear(12, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8)
        )
        labels = torch.arange(400) % 20
        inputs = (torch.randn(20, 12)[labels] + torch.randn(400, 12)).to(hardware)
        optimiser, losses = torch.optim.SGD(network.to(hardware).parameters(), 0.05), []
        sampler = fp.EpisodeSampler(labels, ways=5, shots=range(1, 4), queries=5, episodes=150)
        for batch in sampler:
            optimiser.zero_grad()
            losses.append(loss(*sampler.split(network(inputs[batch])), ways=5).float())
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses).detach()

    with torch.random.fork_rng():
        fused, literal = curve(fp.prototypical_loss), curve(literal_loss)
    assert_close(fused, literal, rtol=1e-4, atol=1e-5)
    assert fused[-30:].mean() < 0.8 * fused[:30].mean()


@pytest.mark.parametrize("backend", ["", "reference"])
def test_nothing_as_large_as_queries_by_ways_by_dim(monkeypatch, backend):
    monkeypatch.setenv("FASTPROTO_BACKEND", backend)
    support, labels, query, asked = episodes_on("cpu", None, 100, 100, 500, 256)
    with profile(profile_memory=True) as trace:
        fp.prototypical_loss(support, labels, query, asked, distance="euclidean").backward()
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) <= 3 * query.nbytes


def test_modules(hardware):
    support, labels, query, asked = episodes_on(hardware, 2)
    criterion = fp.nn.PrototypicalLoss(
        distance="cosine", temperature=torch.nn.Parameter(torch.tensor(0.2))
    )
    loss = copy.deepcopy(criterion).to(hardware)(support, labels, query, asked)
    assert_close(
        loss,
        literal_loss(support, labels, query, asked, 4, distance="cosine", temperature=0.2).float(),
    )
    assert list(dict(criterion.named_parameters())) == ["temperature"]

    backbone = torch.nn.Sequential(torch.nn.BatchNorm1d(11), torch.nn.Unflatten(1, (1, 11)))
    model = fp.nn.ProtoNet(backbone).to(hardware).eval()
    logits = model(support, labels, query)
    assert_close(logits, literal_logits(support, labels, query, 4).float() / (1 + 1e-5))
    assert_close(model(support[1], labels[1], query[1, :1]), logits[1, :1])


def test_shapes_are_known_without_data():
    support, labels, query, _ = episodes_on("meta", 2)
    assert fp.prototypical_logits(support, labels, query, ways=4).shape == (2, 7, 4)


SUPPORT, LABELS, QUERY, ASKED = loss_episodes()
GOOD = {"support": SUPPORT, "support_labels": LABELS, "query": QUERY, "query_labels": ASKED}
BAD_LABELS = [
    ({"support_labels": LABELS + 1, "ways": 4}, "support_labels"),
    ({"support_labels": LABELS - 1, "ways": 4}, "support_labels"),
    ({"query_labels": ASKED + 2**40, "ways": 4}, "query_labels"),
    ({"query_labels": ASKED * 0 + 4, "ways": 5}, "query_labels.*no support has"),
    ({"support_labels": LABELS * 0, "query_labels": ASKED * 0, "ways": 4}, "one class"),
    ({"temperature": torch.tensor(-1.0)}, "temperature must be positive"),
]


@pytest.mark.parametrize("backend", ["", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_LABELS,
        ({"support_labels": LABELS * 0, "query_labels": ASKED * 0}, "one class"),
        ({"query_labels": ASKED * 0 + 9}, "query_labels holds 9, which no support has"),
        ({"query_labels": ASKED[None]}, r"query_labels must have shape \[7\]"),
        ({"query": QUERY[:, 1:]}, "same episodes and D"),
        ({"query": QUERY[None], "query_labels": ASKED[None]}, "same episodes and D"),
        ({"support": SUPPORT[0]}, "support must have shape"),
        ({"query": QUERY[:0], "query_labels": ASKED[:0]}, "query must.*not be empty"),
        ({"query": QUERY.to("meta")}, "query is on meta"),
        ({"ways": 0}, "ways must be at least 1"),
        ({"distance": "l1"}, "distance must be one of"),
        ({"reduction": "max"}, "reduction must be one of"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": torch.ones(2)}, "temperature must be one number"),
    ],
)
def test_bad_values(monkeypatch, backend, change, message):
    monkeypatch.setenv("FASTPROTO_BACKEND", backend)
    with pytest.raises(ValueError, match=message):
        fp.prototypical_loss(**GOOD | change)


@pytest.mark.parametrize(
    "change",
    [
        {"support": SUPPORT.long()},
        {"query": None},
        {"support_labels": LABELS.float()},
        {"query_labels": ASKED.tolist()},
        {"ways": 4.0},
        {"temperature": "warm"},
    ],
)
def test_bad_types(change):
    with pytest.raises(TypeError, match=f"^{next(iter(change))} must"):
        fp.prototypical_loss(**GOOD | change)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real assertion ends the CUDA context")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("change", "message"), BAD_LABELS)
def test_the_triton_kernels_assert(monkeypatch, change, message):
    language = pytest.importorskip("triton.language")
    monkeypatch.setenv("FASTPROTO_BACKEND", "triton")
    failed = []  # the interpreter skips assertions, so note them in its place
    monkeypatch.setattr(
        language, "device_assert", lambda ok, text: ok.handle.data.all() or failed.append(text)
    )
    fp.prototypical_loss(**GOOD)
    assert not failed
    fp.prototypical_loss(**GOOD | change)
    with pytest.raises(ValueError, match=message):
        raise ValueError(failed[0])


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_a_bad_label_is_a_device_side_assertion():
    program = (
        "import torch, fastproto as fp\n"
        "x, y = torch.randn(4, 8).cuda(), torch.arange(4).cuda()\n"
        "fp.prototypical_loss(x, y, x, y + 1, ways=4).item()"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode != 0
    assert "query_labels" in run.stdout + run.stderr


@pytest.mark.gpu
def test_cuda_graphs_and_side_streams_on_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    support, labels, query, asked = episodes_on(device, 3)

    def step():
        loss = fp.prototypical_loss(support, labels, query, asked, ways=4)
        return loss.detach(), *torch.autograd.grad(loss, (support, query))

    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream):  # fails on a host sync
        captured = step()
    for _ in range(2):
        query.detach().mul_(1.5)
        graph.replay()
        assert all(map(torch.equal, captured, step()))
