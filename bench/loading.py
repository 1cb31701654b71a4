"""Time fastproto.load against each library's bare call plus FeatureBank's checks, at two sizes."""

import functools
import json
import pickle
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
import safetensors.torch
import scipy.io
import torch
from common import Contest, argument_parser, chosen, gaussian_classes, hold, require, show
from timing import Job

import fastproto as fp


def write(path: Path, rows: torch.Tensor, labels: torch.Tensor) -> None:
    tensors = {"features": rows, "labels": labels}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    wide = {"label": arrays["labels"], **{f"f{i}": x for i, x in enumerate(rows.T.numpy())}}
    vectors = pa.FixedSizeListArray.from_arrays(arrays["features"].ravel(), rows.shape[1])
    lists = pa.table({"embedding": vectors, "label": arrays["labels"]})
    match path.name:
        case "npz.npz":
            np.savez(path, **arrays)
        case "npy.npy":
            np.save(path, arrays["features"])
            np.save(path.with_stem("labels"), arrays["labels"])
        case "torch.pt":
            torch.save(tensors, path)
        case "safetensors.safetensors":
            safetensors.torch.save_file(tensors, path)
        case "hdf5.h5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        case "pickle.plk":
            by_class = {c: list(rows[labels == c].numpy()) for c in labels.unique().tolist()}
            path.write_bytes(pickle.dumps(by_class))
        case "matlab.mat":
            scipy.io.savemat(path, arrays)
        case "lists.parquet":
            pq.write_table(lists, path)
        case "lists.feather":
            pyarrow.feather.write_feather(lists, path)
        case "lists.jsonl":
            path.write_text("\n".join(map(json.dumps, lists.to_pylist())))
        case "wide.parquet":
            pq.write_table(pa.table(wide), path)
        case "wide.csv":
            pyarrow.csv.write_csv(pa.table(wide), path)


def from_hdf5(path: Path) -> list[np.ndarray]:
    with h5py.File(path) as file:
        return [file["features"][:], file["labels"][:]]


def from_matlab(path: Path) -> list[np.ndarray]:
    arrays = scipy.io.loadmat(path, squeeze_me=True)
    return [arrays["features"], arrays["labels"]]


def from_lists(table: pa.Table) -> list[np.ndarray]:
    values = table["embedding"].combine_chunks().flatten().to_numpy()
    return [values.reshape(len(table), -1), table["label"].to_numpy()]


def from_wide(table: pa.Table) -> list[np.ndarray]:
    columns = table.drop_columns("label").combine_chunks().to_batches()[0]
    return [columns.to_tensor().to_numpy(), table["label"].to_numpy()]


BARE = {
    "npz.npz": lambda path: np.load(path).values(),
    "npy.npy": lambda path: [np.load(path, mmap_mode="r"), np.load(path.with_stem("labels"))],
    "torch.pt": lambda path: torch.load(path).values(),
    "safetensors.safetensors": lambda path: [
        x for _, x in sorted(safetensors.torch.load_file(path).items())
    ],
    "hdf5.h5": from_hdf5,
    "pickle.plk": lambda path: [pickle.loads(path.read_bytes())],
    "lists.parquet": lambda path: from_lists(pq.read_table(path)),
    "lists.feather": lambda path: from_lists(pyarrow.feather.read_table(path)),
    "lists.jsonl": lambda path: from_lists(pyarrow.json.read_json(path)),
    "matlab.mat": from_matlab,
    "wide.parquet": lambda path: from_wide(pq.read_table(path)),
    "wide.csv": lambda path: from_wide(pyarrow.csv.read_csv(path)),
}


def contest(path: Path, count: int, dim: int) -> Contest:
    classes = min(100, count // 10)
    rows, labels = gaussian_classes([count // classes] * classes, dim)
    write(path, rows, labels)
    job = functools.partial(
        fp.load, path, path.with_stem("labels") if path.suffix == ".npy" else None
    )

    def rivals(bank: fp.FeatureBank) -> dict[str, Job]:
        require(torch.equal(bank.features.float(), rows), f"{path.name} was misread")
        return {"bare call": lambda: fp.FeatureBank(*BARE[path.name](path))}

    return Contest(f"{len(rows)}x{dim}", {"file": job}, rivals)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--dim", type=int, default=384)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in chosen(BARE, args.only)]
        contests = (
            (path.name, contest(path, count, args.dim)) for path in paths for count in args.rows
        )
        show([hold(*each, torch.device("cpu"), 1)[0] for each in contests], args)


if __name__ == "__main__":
    main()
