"""fastproto train, extract and reproduce"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

EPISODIC, BATCHES, IMAGES, HARDWARE = "ProtoNet", "Baseline and Baseline++", "Images", "Hardware"


def _option(text: str, panel: str | None = None) -> Any:
    return Option(help=text, rich_help_panel=panel, show_default=False)


Data = Annotated[
    str,
    Argument(
        help="A folder of class folders, an .npz of images, or omniglot, omniglot-val, cifar-fs, "
        "fc100, mini-imagenet or tiered-imagenet."
    ),
]
Root = Annotated[Path | None, _option("Your own copy of a standard set.", IMAGES)]
Side = Annotated[int | None, _option("The side, in pixels, that the network reads.", IMAGES)]
Rotations = Annotated[bool | None, _option("Add right-angle turns as classes.", IMAGES)]
Augment = Annotated[bool | None, _option("Random crops, flips and colour jitter.", IMAGES)]
Backbone = Annotated[str | None, _option("conv4, fc60, resnet7, resnet12 or resnet18.")]
LearningRate = Annotated[float | None, _option("Adam's; 0.001 by default.")]
HalveEvery = Annotated[int | None, _option("Episodes or epochs between halvings; 0 for none.")]
ValidateEvery = Annotated[int | None, _option("Episodes or epochs between validations.")]
Ways = Annotated[int | None, _option("Classes a training episode.", EPISODIC)]
Queries = Annotated[int | None, _option("Queries a class.", EPISODIC)]
Episodes = Annotated[int | None, _option("How many to train on.", EPISODIC)]
Epochs = Annotated[int | None, _option("Passes over the training images.", BATCHES)]
BatchSize = Annotated[int | None, _option("Images a step.", BATCHES)]
Precision = Annotated[str | None, _option("float32 or bfloat16.", HARDWARE)]
Compile = Annotated[bool | None, _option("Use torch.compile; the default on a GPU.", HARDWARE)]
Device = Annotated[str | None, _option("The default is a GPU if there is one.", HARDWARE)]
Progress = Annotated[bool, Option(help="Report progress to standard error.")]


def train(
    data: Data,
    out: Annotated[Path, _option("The folder for the checkpoints and the log.")],
    method: Annotated[str | None, _option("protonet (default), baseline or baseline++.")] = None,
    backbone: Backbone = None,
    ways: Ways = None,
    shots: Annotated[str | None, _option("5, or a mixture such as 1-10.", EPISODIC)] = None,
    queries: Queries = None,
    episodes: Episodes = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    halve_every: HalveEvery = None,
    validate_every: ValidateEvery = None,
    seed: Annotated[int | None, _option("0 by default.")] = None,
    root: Root = None,
    size: Side = None,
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
    from fastproto.report import percent

    run = fastproto.train(**options)
    score = "" if run.val_accuracy is None else f", validation {percent(run.val_accuracy)}%"
    _echo_once(f"{out / 'best.pt'} has the weights of step {run.step:,}{score}")


def extract(
    run: Annotated[Path, Argument(help="A run's folder, or one of its checkpoints.")],
    data: Data,
    out: Annotated[Path, _option("The .npz file to write, which `evaluate` reads.")],
    split: Annotated[str, Option(help="train, val, test or all.")] = "all",
    root: Root = None,
    size: Side = None,
    rotations: Rotations = None,
    batch_size: Annotated[int | None, _option("Images at once.", HARDWARE)] = None,
    precision: Precision = "float32",
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    progress: Progress = True,
) -> None:
    """Compute the features of images with a trained backbone."""
    options = {**locals()}
    del options["run"], options["out"], options["overwrite"]
    import fastproto
    from fastproto.training.hardware import choose_device, join_torchrun, on_first_rank

    def check_out() -> None:
        if out.suffix != ".npz":
            raise ValueError(f"--out must end in .npz, not be {out}")
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} exists; give --overwrite to replace it")
        out.parent.mkdir(parents=True, exist_ok=True)

    join_torchrun(choose_device(device))
    on_first_rank(check_out)
    with fastproto.spread():
        bank = fastproto.extract(on_first_rank(lambda: fastproto.load_run(run)), **options)
    on_first_rank(lambda: bank.save(out))
    _echo_once(f"{out} has {bank}")


def reproduce(
    study: Annotated[str, Argument(help="cao or hou-sato.")],
    data: Data,
    out: Annotated[Path, _option("The folder for the runs. The same command resumes them.")],
    backbone: Backbone = None,
    seeds: Annotated[int, Option(help="How many times to train each network.")] = 1,
    test_episodes: Annotated[int, Option(help="How many to score each network on.")] = 10_000,
    ways: Ways = None,
    shots: Annotated[str | None, _option("Train one at each, such as 1,5,10.", EPISODIC)] = None,
    queries: Queries = None,
    episodes: Episodes = None,
    halve_every: Annotated[int | None, _option("Episodes between halvings.", EPISODIC)] = None,
    validate_every: Annotated[int | None, _option("Episodes between checks.", EPISODIC)] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    root: Root = None,
    size: Side = None,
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
    _echo_once(json.dumps(result.to_dict(), indent=2) if as_json else str(result))


def parse_shots(text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        raise ValueError(f"--shots takes 5, 1-10 or 1,5,10, not {text!r}") from None
    return [shot for span in spans for shot in range(span[0], span[-1] + 1)]


def _echo_once(text: str) -> None:
    from fastproto.training.hardware import on_first_rank

    on_first_rank(lambda: typer.echo(text))
