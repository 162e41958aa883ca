import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset
from toys import fit_codec

import backdrift
from backdrift import InputError
from backdrift.api.training_data import DataSources, prepare_training_data
from backdrift.data.arrays import torch_datasets
from backdrift.modalities.registry import fit_modality
from backdrift.run_config import Recipe
from backdrift.settings import Settings
from backdrift.training.batches import BatchLoader


class AugmentedDataset(Dataset):
    """Item i is (i, noise). As many datasets do, it accepts any index."""

    def __init__(self, draw_noise=lambda: torch.rand(()).item()):
        self.draw_noise = draw_noise

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([index, self.draw_noise()]), index % 2


class Simulator(IterableDataset):
    def __iter__(self):
        while True:
            label = random.randrange(2)
            yield torch.randn(2) + 100 * label, label


class AugmentedStream(IterableDataset):
    def __iter__(self):
        return (AugmentedDataset()[index] for index in range(40))


class ShuffledStream(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([index, 0.5]), index % 2) for index in torch.randperm(40))


@pytest.fixture(autouse=True)
def limit_first_pass(monkeypatch):
    monkeypatch.setattr(torch_datasets, "MAX_STREAM_EXAMPLES", 100)


def read_steps(source, first_step=1, shards=(range(4),)):
    """Return the splits, and the examples and labels of the steps up to 100."""
    splits = prepare_training_data(*fit_modality(source, Settings()), DataSources(source))
    loader = BatchLoader(
        splits.codec, splits.condition_codec, splits.training, Recipe(4, 0), 0, torch.device("cpu")
    )
    steps = islice(loader.iterate_steps(first_step, list(shards)), 101 - first_step)
    batches = [batch for step in steps for batch in step]
    x = torch.cat([batch.x for batch in batches])
    values = (x * splits.codec.scale + splits.codec.mean).numpy()
    labels = torch.cat([batch.condition.to_network_input() for batch in batches]).numpy()
    return splits, values, labels


@pytest.mark.parametrize("source", [AugmentedDataset(), AugmentedStream()], ids=type)
def test_augmentation_differs_between_epochs(source):
    assert len(np.unique(read_steps(source)[1][:, 1])) == 400


@pytest.mark.parametrize(
    "source", [AugmentedDataset(), AugmentedStream(), ShuffledStream()], ids=type
)
def test_training_sees_every_example_except_the_held_out_ones(source):
    splits, values, labels = read_steps(source)
    held_out = set(splits.validation.values[:][:, 0])
    indices = values[:, 0].round()
    assert len(held_out) == 4 and set(indices) == set(range(40)) - held_out
    assert np.array_equal(labels, indices % 2)


def test_infinite_stream_yields_distinct_labeled_examples():
    splits, values, labels = read_steps(Simulator())
    assert len(splits.validation) == 10 and len(np.unique(values, axis=0)) == 400
    assert np.array_equal(labels, values[:, 0] > 50)


@pytest.mark.parametrize("source", [AugmentedDataset(), AugmentedStream(), Simulator()], ids=type)
def test_batches_do_not_depend_on_resuming_or_sharding(source):
    expected = read_steps(source)[1]
    assert np.array_equal(read_steps(source, first_step=70)[1], expected[69 * 4 :])
    assert np.array_equal(read_steps(source, shards=(range(1), range(1, 4)))[1], expected)


def test_reading_leaves_the_global_generators_unchanged():
    torch.manual_seed(0)
    expected = torch.get_rng_state(), random.getstate()
    read_steps(Simulator())
    assert torch.equal(torch.get_rng_state(), expected[0]) and random.getstate() == expected[1]


def test_simulator_trains_resumes_and_scores(tmp_path):
    for steps in 1, 3:
        model = backdrift.train(Simulator(), tmp_path, steps=steps, batch_size=8)
    assert model.labels == ["0", "1"] and model.history.validation_history[-1][0] == 3
    assert len(model.score(Simulator()).per_example) == 100


def test_dataset_with_a_private_generator_resumes_with_the_same_held_out_indices(tmp_path):
    sources = [AugmentedDataset(np.random.default_rng(seed).random) for seed in range(2)]
    first, second = (read_steps(source)[0].validation.values.index for source in sources)
    assert np.array_equal(first, second)
    backdrift.train(sources[0], tmp_path, steps=1, batch_size=8)
    assert backdrift.train(sources[1], tmp_path, steps=2).history.validation_history[-1][0] == 2


def test_changed_dataset_does_not_resume(tmp_path):
    backdrift.train(AugmentedDataset(), tmp_path, steps=1, batch_size=8)
    with pytest.raises(InputError, match="data differs"):
        backdrift.train(AugmentedDataset(random.random), tmp_path, steps=2)


def test_stream_that_cannot_restart_is_read_once():
    class SinglePassStream(IterableDataset):
        items = iter(torch.eye(3))

        def __iter__(self):
            yield from self.items

    assert np.array_equal(fit_codec(SinglePassStream(), Settings())[1].values, np.eye(3))


def test_labels_cannot_be_matched_to_a_stream():
    with pytest.raises(InputError, match=r"Return \(x, label\)"):
        backdrift.train(Simulator(), labels=[0] * 100, steps=1)
