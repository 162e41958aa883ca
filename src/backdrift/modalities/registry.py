"""The one place where modalities, and the components that they share, are registered."""

from collections.abc import Sequence

from backdrift import categorical, gaussian
from backdrift.data.codec import Codec
from backdrift.data.dataset import Dataset
from backdrift.data.detection import detect_kind
from backdrift.data.fields.base import Field
from backdrift.data.sources import Source
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.fields import ImageField
from backdrift.modalities.arrays.modality import ArrayModality
from backdrift.modalities.arrays.pairs import ImagePairModality, PairFields
from backdrift.modalities.base import AnyModality
from backdrift.modalities.events.modality import EventModality
from backdrift.modalities.series.fitting import NoSeriesError
from backdrift.modalities.series.modality import SeriesModality
from backdrift.modalities.tables.modality import TableModality
from backdrift.modalities.text.modality import TextModality
from backdrift.networks.classifier import LabelLogProbability
from backdrift.networks.conditional_mlp import ConditionalMLP
from backdrift.networks.ddpm import DDPMUNet
from backdrift.networks.mlp import MLP
from backdrift.networks.symbols import FlattenedTransformer, SymbolUNet
from backdrift.networks.transformer import Transformer, TransformerClassifier
from backdrift.networks.unet import UNet, UNetClassifier
from backdrift.run_config import FIELD_KEYS
from backdrift.runtime.errors import InputError
from backdrift.serialization.components import Component, register_components
from backdrift.settings import MODALITY_SETTINGS, Settings

_modalities: list[type[AnyModality]] = []


def register_modality(modality: type[AnyModality]) -> None:
    """Add a modality and its components. A later one is asked first whether it reads a source."""
    register_components(*modality.components)
    _modalities.insert(0, modality)


def get_modality(codec: Codec, fields: Sequence[Field] = ()) -> AnyModality:
    """Return the modality that a codec belongs to, given the model's condition fields."""
    image_fields = [field for field in fields if isinstance(field, ImageField)]
    if image_fields and isinstance(codec, ArrayCodec):
        return ImagePairModality(codec, image_fields)
    for modality in _modalities:
        if any(type(codec) is component.constructor for component in modality.components):
            return modality(codec)
    raise InputError(f"{type(codec).__name__} is not the codec of a registered modality.")


def fit_modality(
    source: Source,
    settings: Settings,
    validation_source: Source | None = None,
    pair_fields: PairFields | None = None,
) -> tuple[AnyModality, Dataset]:
    """Read new training data, and return it with the modality of a codec that suits it.

    Args:
        pair_fields: Gives the examples' conditions, if they have any besides a label.
    """
    if settings.time_column is not None and settings.kind is None:
        return _fit_rows_in_time(source, settings, validation_source)
    kind = settings.kind or detect_kind(source, has_text_column=settings.column is not None)
    inapplicable = MODALITY_SETTINGS
    if pair_fields is not None:
        inapplicable -= {"types", "missing"}  # They describe a table of conditions too.
        if kind == "text" and settings.kind is None:
            settings = settings.model_copy(update={"kind": "lines"})
    for modality_class in _modalities:
        if modality_class.accepts(source, kind):
            settings.reject(inapplicable - modality_class.setting_names, f"to {kind} data")
            is_array = modality_class is ArrayModality
            if (
                is_array
                and pair_fields
                and (pair := ImagePairModality.fit_if_paired(source, settings, pair_fields))
            ):
                return pair
            modality, dataset = modality_class.fit(source, settings, validation_source)
            return modality.with_split_rule(dataset), dataset
    raise InputError(
        f"Cannot tell what {source} holds. Give an image directory, or an .npy, .npz, .txt, FASTA, "
        "CSV or Parquet file; or say what it is with `kind`."
    )


def _fit_rows_in_time(
    source: Source, settings: Settings, validation_source: Source | None
) -> tuple[AnyModality, Dataset]:
    """Fit series or, to the rows of entities at irregular times, events."""
    try:
        return fit_modality(
            source, settings.model_copy(update={"kind": "series"}), validation_source
        )
    except NoSeriesError:
        if settings.entity_column is None:
            raise
    return fit_modality(source, settings.model_copy(update={"kind": "events"}), validation_source)


register_modality(ArrayModality)
register_modality(TextModality)
register_modality(TableModality)
register_modality(EventModality)
register_modality(SeriesModality)

register_components(
    Component("gaussian_diffusion", gaussian.GaussianDiffusion),
    Component("schedule", gaussian.Schedule),
    Component("levels", gaussian.Levels),
    Component("categorical_diffusion", categorical.CategoricalDiffusion),
    Component("uniform", categorical.Uniform),
    Component("absorbing", categorical.Absorbing),
    Component("ordinal", categorical.Ordinal),
    Component("graph_walk", categorical.GraphWalk),
    Component("bert", categorical.Bert),
    Component("autoregressive", categorical.Autoregressive),
    Component("mlp", MLP, FIELD_KEYS),
    Component("conditional_mlp", ConditionalMLP, FIELD_KEYS),
    Component("unet", UNet, FIELD_KEYS),
    Component("unet_classifier", UNetClassifier),
    Component("ddpm_unet", DDPMUNet),
    Component("symbol_unet", SymbolUNet),
    Component("transformer", Transformer, FIELD_KEYS),
    Component("transformer_classifier", TransformerClassifier),
    Component("flatten_adapter", FlattenedTransformer),
    Component("label_log_probability", LabelLogProbability),
)
