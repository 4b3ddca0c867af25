"""Local features: RootSIFT (Lowe 2004; Arandjelović and Zisserman 2012), at two bits a dimension."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from distillkit.files import checksum
from distillkit.verification.picture import Picture

SIDE, POINTS = 176, 432  # four stored images then fill a database page
LEVELS = 0.045, 0.1  # a dimension has a bit for each that it exceeds, so Hamming distance is L1 distance
MIN_CONTRAST = 0.01  # a quarter of the usual, for dim and blurred copies
THUMBNAIL = 16
RECORD = np.dtype([("point", "<u2", 2), ("code", "u1", 32)])
VERSION = b"features 1"  # is in the checksum, so that another version's features are made again
CHECKSUM_BYTES, HEAD_BYTES = 32, 8 + THUMBNAIL**2


@dataclass
class Features:
    size: np.ndarray  # the width and height at which they were found
    thumbnail: np.ndarray
    points: np.ndarray  # as shares
    codes: np.ndarray

    @classmethod
    def of(cls, picture: Picture, side: float = SIDE) -> Self:
        grey, most = picture.at_side(side), round(POINTS * (side / SIDE) ** 2)
        sift = cv2.SIFT.create(most, contrastThreshold=MIN_CONTRAST, enable_precise_upscale=True)
        keypoints, histograms = sift.detectAndCompute(grey, None)
        size = np.array(grey.shape[::-1])
        thumbnail = cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
        if not keypoints:
            return cls(size, thumbnail, np.zeros((0, 2), np.float32), np.zeros((0, 32), np.uint8))
        roots = np.sqrt(histograms[:most] / histograms[:most].sum(1, keepdims=True).clip(min=1))
        codes = np.packbits(np.concatenate([roots > level for level in LEVELS], 1), 1)
        points = (np.array([keypoint.pt for keypoint in keypoints[:most]]) + 0.5) / size
        return cls(size, thumbnail, points.astype(np.float32), codes)

    @cached_property
    def mirrored_codes(self) -> np.ndarray:
        """What the same points have in a mirror: each 4 x 4 x 8 histogram's rows and directions are reversed."""
        bits = np.unpackbits(self.codes, 1).reshape(-1, len(LEVELS), 4, 4, 8)
        return np.packbits(bits[:, :, ::-1][..., -np.arange(8)].reshape(-1, 256), 1)

    def to_bytes(self) -> bytes:
        records = np.empty(len(self.codes), RECORD)
        records["point"], records["code"] = np.round(self.points.clip(0, 1) * 65535), self.codes
        data = self.size.astype("<u4").tobytes() + self.thumbnail.tobytes() + records.tobytes()
        return data + checksum(VERSION + data).encode()

    @classmethod
    def from_bytes(cls, stored: object) -> Self | None:
        """None for what is absent, damaged, or of another version."""
        if not isinstance(stored, bytes):
            return None
        data = stored[:-CHECKSUM_BYTES]
        if stored[-CHECKSUM_BYTES:] != checksum(VERSION + data).encode():
            return None
        thumbnail = np.frombuffer(data[8:HEAD_BYTES], np.uint8).reshape(THUMBNAIL, THUMBNAIL)
        records = np.frombuffer(data[HEAD_BYTES:], RECORD)
        points = records["point"].astype(np.float32) / 65535
        return cls(np.frombuffer(data[:8], "<u4").astype(int), thumbnail, points, records["code"].copy())
