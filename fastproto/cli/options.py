"""The options of the commands that read embeddings."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastproto.cli.common import option

EPISODES, FILE, OUTPUT = "Episodes", "Reading the file", "Output"
_SYNTAX = "none, l2, center, pca, est, lda, episode-est or episode-lda, joined by +"

File = Annotated[
    Path,
    Argument(help="Embeddings: .csv, .tsv, .parquet, .npz, .npy, .pt, .safetensors, .h5 or .pkl."),
]
Transform = Annotated[str | None, option(f"{_SYNTAX}.")]
Head = Annotated[str, Option(help="prototype, baseline, baseline++, ridge or logistic.")]
Methods = Annotated[
    str | None, option("Such as none,est+l2,l2+logistic; by default, the transforms.")
]
Base = Annotated[
    Path | None, option("Other classes to fit transforms on; by default, the file's train classes.")
]
Shots = Annotated[
    str | None, option("Labelled rows a class: 5, 1-10 (default) or 1,5,10.", EPISODES)
]
Ways = Annotated[
    str | None, option("Classes an episode, or all; 5 by default, and 2 to diagnose.", EPISODES)
]
Queries = Annotated[str | None, option("Test rows a class, or all; 15 by default.", EPISODES)]
Episodes = Annotated[
    int | None, option("How many to draw: 10,000, or 100 of all the ways and queries.", EPISODES)
]
MinShots = Annotated[
    int | None,
    option("Give each class its own number of labelled rows, from this to --shots.", EPISODES),
]
QueryPool = Annotated[Path | None, option("A test set, from which all the queries come.", EPISODES)]
Groups = Annotated[
    str | None,
    option("The column or file of patients, speakers or the like, to keep apart.", EPISODES),
]
QueryLabels = Annotated[
    Path | None, option("The labels of --query-pool, if in a second file.", FILE)
]
QueryGroups = Annotated[
    str | None, option("Its groups, if not in the column that --groups names.", FILE)
]
Interval = Annotated[
    str,
    Option(
        help="fresh, for new rows of these classes, or episodes, as in the papers.",
        rich_help_panel=OUTPUT,
    ),
]
ByClass = Annotated[
    bool,
    Option(
        "--by-class",
        help="Add accuracy by class; in JSON, the confusion matrix too.",
        rich_help_panel=OUTPUT,
    ),
]
PlotConfusion = Annotated[Path | None, option("Draw the confusion matrix in this file.", OUTPUT)]
Seed = Annotated[
    int, Option(help="Gives the same episodes on any device.", rich_help_panel=EPISODES)
]
Split = Annotated[
    str | None, option("train, val, test or all; test if the file has a split.", EPISODES)
]
MinRows = Annotated[
    int | None, option("Leave out the classes with fewer rows than this.", EPISODES)
]
Labels = Annotated[Path | None, option("The labels, if they are in a second file.", FILE)]
BaseLabels = Annotated[Path | None, option("The labels of --base, if in a second file.", FILE)]
LabelColumn = Annotated[str | None, option("The column or array of labels.", FILE)]
FeatureColumns = Annotated[str | None, option("Names or patterns, such as emb_* or a,b,c.", FILE)]
Decimal = Annotated[str | None, option("A CSV file's decimal mark: . or ,", FILE)]
AsJson = Annotated[
    bool, Option("--json", help="Print JSON in place of the table.", rich_help_panel=OUTPUT)
]
Csv = Annotated[Path | None, option("Also write the figures to this CSV file.", OUTPUT)]
Plot = Annotated[Path | None, option("Also draw them in this .png, .svg or .pdf file.", OUTPUT)]
Device = Annotated[str | None, option("The default is a GPU if there is one.")]
