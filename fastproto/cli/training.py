"""fastproto train, extract and reproduce"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fastproto.cli.common import check_outputs, echo_once, option, parse_shots

if TYPE_CHECKING:
    from fastproto.data.bank import FeatureBank

EPISODIC, BATCHES, IMAGES, HARDWARE = "ProtoNet", "Baseline and Baseline++", "Images", "Hardware"
OPTIMIZER = "Optimiser"


Data = Annotated[
    str,
    Argument(
        help="A folder of class folders, an .npz of images, or omniglot, omniglot-val, cifar-fs, "
        "fc100, mini-imagenet or tiered-imagenet."
    ),
]
Root = Annotated[Path | None, option("Your own copy of a standard set.", IMAGES)]
Side = Annotated[int | None, option("The side, in pixels, that the network reads.", IMAGES)]
Bits = Annotated[int | None, option("The bits in use in 16-bit images, such as 12.", IMAGES)]
Rotations = Annotated[bool | None, option("Add right-angle turns as classes.", IMAGES)]
Augment = Annotated[bool | None, option("Random crops, flips and colour jitter.", IMAGES)]
Backbone = Annotated[str | None, option("conv4, fc60, resnet7, resnet12 or resnet18.")]
Optimizer = Annotated[str | None, option("adam (default), adamw or sgd.", OPTIMIZER)]
LearningRate = Annotated[float | None, option("0.001 by default; 0.01 for sgd.", OPTIMIZER)]
Momentum = Annotated[float | None, option("SGD's; 0.9 by default.", OPTIMIZER)]
WeightDecay = Annotated[float | None, option("0 by default; 0.01 for adamw.", OPTIMIZER)]
Schedule = Annotated[str | None, option("step (default), which halves, or cosine.", OPTIMIZER)]
HalveEvery = Annotated[
    int | None, option("Episodes or epochs between halvings; 0 for none.", OPTIMIZER)
]
ValidateEvery = Annotated[int | None, option("Episodes or epochs between validations.")]
Ways = Annotated[int | None, option("Classes a training episode.", EPISODIC)]
Queries = Annotated[int | None, option("Queries a class.", EPISODIC)]
Episodes = Annotated[int | None, option("How many to train on.", EPISODIC)]
Epochs = Annotated[int | None, option("Passes over the training images.", BATCHES)]
BatchSize = Annotated[int | None, option("Images a step.", BATCHES)]
Precision = Annotated[str | None, option("float32 or bfloat16.", HARDWARE)]
Compile = Annotated[bool | None, option("Use torch.compile; the default on a GPU.", HARDWARE)]
Device = Annotated[str | None, option("The default is a GPU if there is one.", HARDWARE)]
BankOut = Annotated[Path, option("The .npz file to write, which `evaluate` and `fit` read.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")]
Progress = Annotated[bool, Option(help="Report progress to standard error.")]


def train(
    data: Data,
    out: Annotated[Path, option("The folder for the checkpoints and the log.")],
    method: Annotated[str | None, option("protonet (default), baseline or baseline++.")] = None,
    backbone: Backbone = None,
    init: Annotated[Path | None, option("An earlier run, whose weights to start from.")] = None,
    ways: Ways = None,
    shots: Annotated[str | None, option("5, or a mixture such as 1-10.", EPISODIC)] = None,
    queries: Queries = None,
    episodes: Episodes = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    optimizer: Optimizer = None,
    learning_rate: LearningRate = None,
    momentum: Momentum = None,
    weight_decay: WeightDecay = None,
    schedule: Schedule = None,
    halve_every: HalveEvery = None,
    validate_every: ValidateEvery = None,
    seed: Annotated[int | None, option("0 by default.")] = None,
    root: Root = None,
    size: Side = None,
    bits: Bits = None,
    rotations: Rotations = None,
    augment: Augment = None,
    precision: Precision = None,
    compile: Compile = None,
    device: Device = None,
    resume: Annotated[bool, Option("--resume", help="Carry on the run in --out, if any.")] = False,
    progress: Progress = True,
) -> None:
    """Train a backbone on images. The defaults are the papers', lowered to fit the data."""
    options = {**locals(), "shots": parse_shots(shots)}
    import fastproto
    from fastproto.results.report import percent

    run = fastproto.train(**options)
    score = "" if run.val_accuracy is None else f", validation {percent(run.val_accuracy)}%"
    echo_once(f"{out / 'best.pt'} has the weights of step {run.step:,}{score}")


def extract(
    run: Annotated[Path, Argument(help="A run's folder, or one of its checkpoints.")],
    data: Data,
    out: BankOut,
    split: Annotated[str, Option(help="train, val, test or all.")] = "all",
    root: Root = None,
    size: Side = None,
    bits: Bits = None,
    rotations: Rotations = None,
    batch_size: Annotated[int | None, option("Images at once.", HARDWARE)] = None,
    precision: Precision = "float32",
    device: Device = None,
    overwrite: Overwrite = False,
    progress: Progress = True,
) -> None:
    """Compute the features of images with a trained backbone."""
    options = {**locals()}
    del options["run"], options["out"], options["overwrite"]
    import fastproto
    from fastproto.utils.distributed import on_first_rank

    def compute() -> "FeatureBank":
        return fastproto.extract(on_first_rank(lambda: fastproto.load_run(run)), **options)

    bank = write_bank(compute, [run, *run.glob("*.pt"), data, root], out, overwrite, device)
    echo_once(f"{out} has {bank}")


def write_bank(
    compute: Callable[[], "FeatureBank"],
    inputs: list[str | Path | None],
    out: Path,
    overwrite: bool,
    device: str | None,
) -> "FeatureBank":
    """Check `out`, compute a bank on all of torchrun's ranks, and save it from the first."""
    from fastproto.io.atomic import locked
    from fastproto.utils.distributed import choose_device, join_torchrun, on_first_rank, spread

    def check() -> None:
        if out.suffix != ".npz":
            raise ValueError(f"--out must end in .npz, not be {out}")
        out.parent.mkdir(parents=True, exist_ok=True)
        check_outputs(inputs, out, overwrite=True)
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} exists; give --overwrite to replace it")

    def save() -> None:
        with locked(out):
            check()  # another process may have written it since
            bank.save(out)

    join_torchrun(choose_device(device))
    on_first_rank(check)
    with spread():
        bank = compute()
    on_first_rank(save)
    return bank


def reproduce(
    study: Annotated[str, Argument(help="cao or hou-sato.")],
    data: Data,
    out: Annotated[Path, option("The folder for the runs. The same command resumes them.")],
    backbone: Backbone = None,
    seeds: Annotated[int, Option(help="How many times to train each network.")] = 1,
    test_episodes: Annotated[int, Option(help="How many to score each network on.")] = 10_000,
    ways: Ways = None,
    shots: Annotated[str | None, option("Train one at each, such as 1,5,10.", EPISODIC)] = None,
    queries: Queries = None,
    episodes: Episodes = None,
    halve_every: Annotated[int | None, option("Episodes between halvings.", EPISODIC)] = None,
    validate_every: Annotated[int | None, option("Episodes between checks.", EPISODIC)] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    optimizer: Optimizer = None,
    learning_rate: LearningRate = None,
    momentum: Momentum = None,
    weight_decay: WeightDecay = None,
    schedule: Schedule = None,
    root: Root = None,
    size: Side = None,
    bits: Bits = None,
    rotations: Rotations = None,
    augment: Augment = None,
    precision: Precision = None,
    compile: Compile = None,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the tables.")] = False,
    progress: Progress = True,
) -> None:
    """Train a paper's networks, and print its tables beside the published figures."""
    options = {**locals(), "shots": parse_shots(shots)}
    del options["as_json"]
    import fastproto

    result = fastproto.reproduce(**options)
    echo_once(json.dumps(result.to_dict(), indent=2) if as_json else str(result))
