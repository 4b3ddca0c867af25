"""Verified search: from what the finder found to a search result."""

from typing import Any

import numpy as np
from PIL import Image

from distillkit.data.images import ImageLike, as_source, load_image, load_with_digest
from distillkit.errors import UnreadableImage
from distillkit.results import Match, SearchResult
from distillkit.search.reader import IndexedImages
from distillkit.verification.finder import Findings, find_sources
from distillkit.verification.picture import DECODE_SIZE
from distillkit.verification.proof import Proof
from distillkit.verification.references import Candidate


def unread_result(query: ImageLike) -> Any:
    """What every result starts as."""
    return {"query": query if isinstance(query, str) else None, "status": "unreadable", "matches": []}


def search_verified(query: ImageLike, images: IndexedImages, k: int | None) -> SearchResult:
    result = unread_result(query)
    try:
        if isinstance(query, Image.Image):
            image, digest = load_image(query), None
        else:
            image, digest = load_with_digest(as_source(query), DECODE_SIZE)
    except UnreadableImage as error:
        return result | {"reason": error.reason}
    findings = find_sources(image, digest, images.model, images)
    if matches := findings.matches():
        result |= {"status": "match", "matches": [_match(*found) for found in matches[:k]]}
        unchecked = sorted(candidate.key for candidate in findings.unreadable.keys() - findings.proofs.keys())
        return result | ({"unverified": unchecked} if unchecked else {})
    return result | _without_match(findings, images)


def _match(candidate: Candidate, proof: Proof) -> Match:
    return {
        "path": candidate.key,
        "score": proof.score,
        "verified": True,
        "region": _as_corners(proof.region),
        "source_region": _as_corners(proof.region_in_reference),
    }


def _as_corners(corners: np.ndarray) -> list[list[float]]:
    return corners.astype(float).round(4).tolist()


def _without_match(findings: Findings, images: IndexedImages) -> dict[str, Any]:
    if not (nearest := findings.nearest):
        return {"status": "no_source"}
    if not findings.unreadable:
        with findings.noting_unreadable(nearest):
            images.picture(nearest)  # its stored features may be all that ruled it out
    shown = next(iter(findings.unreadable), nearest)
    answer: dict[str, Any] = {"nearest": {"path": shown.key, "score": shown.score, "verified": False}}
    if not findings.unreadable:
        return {"status": "no_source"} | answer
    return {"status": "unverified", "reason": findings.unreadable[shown]} | answer
