"""Evaluate images by a vision model's features, and other arrays by their values."""

import numpy as np
import torch
from torch.nn import functional as F

from backdrift.data.dataset import Values
from backdrift.data.images import pictures
from backdrift.evaluation import charts, distances
from backdrift.evaluation.evaluator import Evaluator, HeldOutPairs, Metric
from backdrift.evaluation.figures import Findings, ReportPanel
from backdrift.evaluation.vision import load_feature_extractor
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.images import convert_to_8_bit, is_drawable
from backdrift.modalities.arrays.pair_checks import check_pairs
from backdrift.modalities.base import FeatureExtractor
from backdrift.runtime.devices import has_native_bfloat16
from backdrift.runtime.errors import require
from backdrift.runtime.logging import create_progress_bar
from backdrift.runtime.randomness import Device

DEFAULT_FEATURE_MODEL = "facebook/dinov2-small"
FEATURE_BATCH_SIZE = 32
FEATURE_INPUT_SIDE = 224
MAX_THUMBNAIL_SIDE = 64
"""Images up to this size get half the input side: more enlargement adds time and no detail."""

MAX_POOLED_VALUES = 1024
MAX_PANEL_SIZE = (1200, 4000)
PANEL_ROW_PIXELS = 512
MAX_PANEL_PAIRS_PER_ROW = 4
MAX_PANEL_SIGNALS = 8
MAX_PANEL_TABLE_SIDE = 12


class ArrayEvaluator(Evaluator):
    """Fréchet and kernel distances, precision and recall, between features of arrays.

    Args:
        codec: Describes the examples.
        features: "pixels" for pooled values. For images, also a transformers vision model, or a
            function from RGB in [0, 1], shape (batch, 3, height, width), to (batch, features).
            By default DEFAULT_FEATURE_MODEL for images, and otherwise "pixels".
        device: Where the feature extractor runs.
    """

    def __init__(
        self, codec: ArrayCodec, features: str | FeatureExtractor | None, device: Device
    ) -> None:
        self.codec = codec
        self.device = device
        features = features or (DEFAULT_FEATURE_MODEL if is_drawable(codec) else "pixels")
        require(
            is_drawable(codec) or features == "pixels",
            f"Only images take a feature extractor as `features`, not {codec.describe()}.",
        )
        self.extractor: FeatureExtractor | None = None
        description = "pixels"
        if not isinstance(features, str):
            self.extractor = features
            description = "your own"
        elif features != "pixels":
            is_thumbnail = max(codec.encoded_shape[1:]) <= MAX_THUMBNAIL_SIDE
            side = FEATURE_INPUT_SIDE // 2 if is_thumbnail else FEATURE_INPUT_SIDE
            is_default = features == DEFAULT_FEATURE_MODEL
            use_bfloat16 = is_default and has_native_bfloat16(torch.device(device))
            self.extractor = load_feature_extractor(features, side, device, use_bfloat16)
            description = f"{features} at {side}×{side}"
            if use_bfloat16:
                description += " in bfloat16"
        self.settings = {"features": description}

    def convert_samples(self, samples: np.ndarray) -> np.ndarray:
        return samples

    @torch.no_grad()
    def compute_features(self, items: np.ndarray) -> np.ndarray:
        if self.extractor is None:
            return self.embed_items(items).astype(np.float64)
        features = []
        starts = range(0, len(items), FEATURE_BATCH_SIZE)
        with create_progress_bar() as bar:
            for start in bar.track(starts, description="Features"):
                batch = items[start : start + FEATURE_BATCH_SIZE]
                pixels = torch.from_numpy(convert_to_8_bit(self.codec, batch)) / 255
                if pixels.shape[1] % 2 == 0:  # Composite LA and RGBA over white.
                    pixels = torch.ones(()).lerp(pixels[:, :-1], pixels[:, -1:])
                features.append(self.extractor(pixels.expand(-1, 3, -1, -1).to(self.device)).cpu())
        return torch.cat(features).flatten(1).double().numpy()

    def create_metrics(self, training: Values) -> dict[str, Metric]:
        return {
            "frechet_distance": Metric(
                "Between Gaussian fits to the features; it grows as samples get fewer.",
                distances.compute_frechet_distance,
            ),
            "kernel_distance": Metric(
                "Between the features; unbiased at any count.", distances.compute_kernel_distance
            ),
            "precision": Metric("Fraction of samples that look real.", distances.compute_coverage),
            "recall": Metric(
                "Fraction of real examples that samples cover.",
                lambda samples, real: distances.compute_coverage(real, samples),
            ),
        }

    def embed_items(self, items: np.ndarray) -> np.ndarray:
        x = self.codec.encode(items).float()
        if self.codec.symbol_count:  # Map to [-2, 2), which has about unit variance.
            x = x * 4 / self.codec.symbol_count - 2
        if axis_count := self.codec.layout.axis_count:
            max_side = max(1, round((MAX_POOLED_VALUES / x.shape[1]) ** (1 / axis_count)))
            sides = [min(side, max_side) for side in x.shape[2:]]
            if axis_count == 2:
                x = F.adaptive_avg_pool2d(x, (sides[0], sides[1]))
            else:
                x = F.adaptive_avg_pool1d(x, sides[0])
        return x.flatten(1).numpy()

    def check_conditions(self, pairs: HeldOutPairs) -> Findings:
        return check_pairs(self.codec, pairs)

    def create_panel(self, items: np.ndarray) -> ReportPanel:
        if is_drawable(self.codec):
            # An even column count keeps each pair of `create_pair_panel` in one row.
            pair_count = PANEL_ROW_PIXELS // (2 * self.codec.encoded_shape[2])
            column_count = 2 * max(1, min(MAX_PANEL_PAIRS_PER_ROW, pair_count))
            grid = pictures.draw_grid(convert_to_8_bit(self.codec, items), column_count)
            grid.thumbnail(MAX_PANEL_SIZE)
            return ReportPanel(charts.encode_data_uri(grid.save))
        if self.codec.layout.axis_count == 1:
            signals = self.codec.layout.to_network(items[:MAX_PANEL_SIGNALS])[:, 0]
            chart = charts.render_chart(lambda axes: axes.plot(signals.T, linewidth=0.8))
            return ReportPanel(chart)
        rows = items.reshape(len(items), -1)[:MAX_PANEL_TABLE_SIDE, :MAX_PANEL_TABLE_SIDE]
        return ReportPanel(rows=[[f"{value:.4g}" for value in row] for row in rows.tolist()])
