"""The queries of `queries="all"`: each class's rows in order, less the episode's supports."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastproto.episodes.population import Population
from fastproto.episodes.source import EMPTY, Part


class AllQueries:
    def __init__(self, population: Population) -> None:
        self._index, self._has_pool = population.query.classes, population.has_pool
        self._class_of_rows = torch.from_numpy(population.support.class_of_rows())
        index, sizes = self._index, self._index.sizes
        self._places = np.zeros(population.query.rows, np.int64)  # of each row in its class
        self._places[index.rows()] = np.arange(sizes.sum()) - np.repeat(
            sizes.cumsum() - sizes, sizes
        )

    def of(self, support: Tensor, part: Part) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a batch's query, outliers and truth. The outliers' ways end `support`."""
        device, ways = support.device, part.ways
        classes, support = self._class_of_rows.to(device)[support[..., 0]], support[:, :ways]
        if part.is_packed:
            return self._packed(classes.numpy(), support.numpy(), part)
        rows_of_classes = self._rows_of_classes.to(device)
        query = rows_of_classes[classes[:, :ways]]
        if not self._has_pool:
            query.scatter_(2, torch.from_numpy(self._places).to(device)[support], EMPTY)
        return query, rows_of_classes[classes[:, ways:]].flatten(1) if part.outliers else None, None

    @cached_property
    def _rows_of_classes(self) -> Tensor:
        is_filled = np.arange(self._index.sizes.max()) < self._index.sizes[:, None]
        rows = np.full(is_filled.shape, EMPTY)
        rows[is_filled] = self._index.rows()
        return torch.from_numpy(rows)

    def _packed(
        self, classes: np.ndarray, support: np.ndarray, part: Part
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        shape, outliers = (len(classes), part.ways, part.queries), None
        query, begins, lengths = self._end_to_end(classes[:, : part.ways], part.ways * part.queries)
        truth = np.tile(np.arange(part.ways, dtype=np.int32), len(classes)).repeat(lengths)
        if not self._has_pool:
            holes = begins[..., None] + self._places[support]
            np.put_along_axis(query, holes.reshape(len(holes), -1), EMPTY, 1)
        if part.outliers:
            outliers = torch.from_numpy(self._end_to_end(classes[:, part.ways :], part.outliers)[0])
        return torch.from_numpy(query).view(shape), outliers, torch.from_numpy(truth).view(shape)

    def _end_to_end(self, classes: np.ndarray, slots: int) -> tuple[np.ndarray, ...]:
        """Return the classes' rows [E, slots], where each class begins, and its slots, flat."""
        members, sizes = self._index.members, self._index.sizes[classes]
        begins = sizes.cumsum(1) - sizes
        lengths = np.diff(begins, append=slots).ravel()  # the last class has the empty slots too
        places = np.repeat(self._index.starts[classes] - begins, lengths).reshape(-1, slots)
        places += np.arange(slots)
        rows = places if members is None else members.take(places, mode="clip").astype(np.int64)
        rows[np.arange(slots) >= sizes.sum(1, keepdims=True)] = EMPTY
        return rows, begins, lengths
