"""Scoring a copy detector as `search` runs it."""

from typing import Any

import numpy as np

from distillkit.console import progress
from distillkit.data.decoded import load_item
from distillkit.data.items import Item
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage
from distillkit.evaluation.copies import MATCHES
from distillkit.evaluation.ranking import NO_MATCH, Ranking, rank
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import TorchModel
from distillkit.tasks.base import Embedded
from distillkit.tasks.copies import score_ranking
from distillkit.tasks.scorer import Scorer
from distillkit.threads import map_ahead
from distillkit.verification.finder import Findings, find_sources
from distillkit.verification.picture import DECODE_SIZE
from distillkit.verification.references import Candidate, References
from distillkit.verification.scores import VERIFIED


class _Gallery(References):
    def __init__(self, embedded: Embedded) -> None:
        super().__init__()
        self.embedded, self.items = embedded, embedded.gallery_items
        self.rows = {item.digest: row for row, item in enumerate(self.items)}  # identical files were merged

    def nearest(self, vectors: np.ndarray, k: int) -> list[list[Candidate]]:
        scores, ids = rank(vectors, self.embedded.gallery, k, self.embedded.background)
        return [list(map(self._candidate, *row)) for row in zip(ids.tolist(), scores.tolist())]

    def with_digest(self, digest: str) -> list[Candidate]:
        return [self._candidate(self.rows[digest])] if digest in self.rows else []

    def source(self, candidate: Candidate) -> ImageSource:
        return self.items[self.rows[candidate.content]]

    def _candidate(self, row: int, score: float = 0) -> Candidate:
        return Candidate(self.items[row].key, self.items[row].digest, score)


def score_verified(scorer: Scorer, query_model: Encoder, gallery_model: Encoder) -> dict[str, Any]:
    embedded, compute = scorer.embed(query_model, gallery_model), scorer.embedder.compute
    gallery, model = _Gallery(embedded), TorchModel(query_model)

    def search(query: Item) -> list[tuple[float, int]]:
        try:
            findings = find_sources(load_item(query, DECODE_SIZE), query.digest, model, gallery)
        except UnreadableImage:  # since it was embedded, a moment ago
            findings = Findings()
        best = findings.ranked()[: max(MATCHES, len(findings.matches()))]
        return [(proof.score, gallery.rows[candidate.content]) for candidate, proof in best]

    own = [embedded.query_items[row] for row in compute.world.shard(len(embedded.query_items))]
    found = []
    with progress("verifying", len(own)) as advance:
        for matches in map_ahead(search, own, compute.runtime.workers):
            found.append(matches)
            advance()
    found = [matches for part in compute.world.all_gather_object(found) for matches in part]
    width = max(MATCHES, *map(len, found))
    table = np.array([matches + [(-np.inf, NO_MATCH)] * (width - len(matches)) for matches in found])
    ranking = Ranking(table[..., 0], table[..., 1].astype(int))
    return score_ranking(ranking, embedded.query_items, embedded.gallery_items, VERIFIED)
