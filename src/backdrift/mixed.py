"""Diffusion for rows of numbers and symbols, as a product: p(symbols) · p(numbers | symbols).

The forward process noises the numbers and then masks the symbols. Each half keeps its own loss,
bound and sampler, and sees the one network through an adapter. Training shows the network random
subsets of the numbers as they are, so that filling is conditioning and not replacement.

A third term of the loss teaches the same network each hidden cell's conditional mean or
probabilities, so that a best estimate takes one call and not the average of many samples.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from backdrift.categorical import Absorbing, CategoricalDiffusion
from backdrift.categorical.tensors import compute_cross_entropy
from backdrift.conditioning import Condition, NetworkCondition
from backdrift.conditioning.observed import OBSERVED, pack_observed
from backdrift.gaussian import Estimate, GaussianDiffusion, Schedule
from backdrift.gaussian.coefficients import combine_linearly
from backdrift.gaussian.schedules import scales
from backdrift.network_protocol import Network, call_with_and_without_condition, in_evaluation_mode
from backdrift.process import Bound, Process, ScoringInputs
from backdrift.runtime.devices import get_float64_device
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampler_config import SamplerConfig, SamplingInputs, SamplingPlan

MAX_LOGITS = 2**22

SYMBOL_TIME = -20.0
"""The time that the network gets while it predicts symbols: that of pure noise."""

ESTIMATE_TIME = 20.0
"""The time that the network gets while it estimates hidden cells."""

NUMBER_WEIGHT = 2
"""About how much more the bound weighs a number's squared error than a symbol's nats."""

ESTIMATE_WEIGHT = 2.0
MIN_HIDDEN_FRACTION = 0.1

_NUMBERS = "<numbers>"
_AVOID = "<avoid>"
"""Fields that reach the symbols' adapter beside the user's, and never the network."""

NORMAL_GRID = torch.linspace(-4, 4, 513, dtype=torch.float64)
"""The encoded numbers at which `TableDiffusion.quantiles` holds each column's value."""


class _ControlVariateDiffusion(GaussianDiffusion):
    """The same bound with far less variance, for numbers that are each standard normal.

    The denoiser v̂ = 0 with the large variance is exact for N(0, I), so its terms average to
    -log N(x_0). They are subtracted draw by draw, and that average is added back.
    """

    def compute_prior_term(self, x0: Tensor) -> Tensor:
        return (x0.square() + math.log(2 * math.pi)).sum(1) / 2

    def compute_step_term(
        self, prediction: Estimate, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        control = Estimate.from_target("v", torch.zeros_like(xt), xt, t, self.schedule)
        control_term = super().compute_step_term(control, x0, xt, s, t)
        return super().compute_step_term(prediction, x0, xt, s, t) - control_term

    def estimate_term_sizes(self) -> Tensor:
        return self.compute_training_weights()


class _ColumnTables(NamedTuple):
    """The constants that describe a table's columns. K is the largest number of categories.

    Attributes:
        output_indices: Each logit's index in the network's output, shape (symbols, K).
        is_padding: Whether a category is beyond its symbol's size, shape (symbols, K).
        means_missing: Whether a category marks a missing cell, shape (symbols, K).
        is_flag: Whether a column says that a number is missing, shape (columns,).
        optional_numbers: The index of each flag's number, shape (flags,).
        grid_edges: The midpoints of `NORMAL_GRID`, shape (512,).
        standardized_quantiles: Shape (513, numbers), or empty if there are no quantiles.
    """

    output_indices: Tensor
    is_padding: Tensor
    means_missing: Tensor
    is_flag: Tensor
    optional_numbers: Tensor
    grid_edges: Tensor
    standardized_quantiles: Tensor

    def to(self, device: Device) -> _ColumnTables:
        return _ColumnTables(*(table.to(device) for table in self))

    def select_logits(self, output: Tensor, is_excluded: Tensor) -> Tensor:
        """Return the symbols' logits, shape (rows, symbols, K), with -inf where `is_excluded`."""
        logits = output.index_select(1, self.output_indices.flatten())
        logits = logits.view(len(output), *self.output_indices.shape)
        return logits.masked_fill(is_excluded, -math.inf)


@dataclass(eq=False)
class TableDiffusion(Process):
    """A row is a float tensor: `numbers` values of unit variance, then one symbol for each size.

    The network is called as `network(x, time, observed)`. In x, a masked symbol is the largest
    size, and the numbers are noisy except where `observed`, of shape (rows, numbers), is true. It
    returns a velocity for each number, followed by each symbol's logits. At ESTIMATE_TIME, it
    returns each number's negated, standardized conditional mean instead of a velocity.

    Given a `Condition`, the third argument is that condition with `observed` as one more field,
    which `unpack_observed` separates again.

    Attributes:
        numbers: How many columns are real numbers.
        sizes: Each symbol's number of categories.
        quantiles: Each number's value in the data's units at NORMAL_GRID, shape (numbers, 513).
            Without them the network is not trained to `estimate`.
        optional_numbers: The numbers that can be missing. The last symbols are their flags.
        optional_symbols: The symbols whose value 0 means missing.
    """

    numbers: int
    sizes: tuple[int, ...]
    quantiles: Tensor | None = None
    optional_numbers: tuple[int, ...] | None = None
    optional_symbols: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self.mask = max(self.sizes, default=1)
        require(
            len(self.sizes) * self.mask <= MAX_LOGITS,
            f"{len(self.sizes):,} columns of up to {self.mask:,} categories are past the limit of "
            f"{MAX_LOGITS:,} for their product. Make the largest an identifier with `types`.",
        )
        schedule = Schedule.geometric(1000, 0.003, 40)
        step_weights = (1 + ((schedule.times[1:] / 2 - 0.7) / 1.5) ** 2) ** -1.5
        self.gaussian = _ControlVariateDiffusion(
            schedule, variance="large", step_weights=step_weights
        )
        self.categorical = CategoricalDiffusion(Absorbing(self.mask))
        standardized_quantiles = torch.empty(0)
        if self.quantiles is not None:
            density = (-NORMAL_GRID.square() / 2).softmax(0)
            self._means = self.quantiles @ density
            deviations = self.quantiles - self._means[:, None]
            self._scales = (deviations.square() @ density).sqrt().clamp(min=1e-300)
            standardized_quantiles = (deviations.T / self._scales).float()
        self._tables = self._build_tables(standardized_quantiles)

    def _build_tables(self, standardized_quantiles: Tensor) -> _ColumnTables:
        sizes = torch.tensor(self.sizes, dtype=torch.long)[:, None]
        categories = torch.arange(self.mask)
        is_padding = categories >= sizes
        first_outputs = self.numbers + sizes.cumsum(0) - sizes
        means_missing = torch.zeros_like(is_padding)
        means_missing[list(self.optional_symbols or ()), 0] = True
        optional_numbers = torch.tensor(self.optional_numbers or (), dtype=torch.long)
        column_count = self.numbers + len(self.sizes)
        return _ColumnTables(
            output_indices=(first_outputs + categories).masked_fill(is_padding, 0),
            is_padding=is_padding,
            means_missing=means_missing,
            is_flag=torch.arange(column_count) >= column_count - len(optional_numbers),
            optional_numbers=optional_numbers,
            grid_edges=(NORMAL_GRID[1:] + NORMAL_GRID[:-1]).float() / 2,
            standardized_quantiles=standardized_quantiles,
        )

    def to(self, device: Device) -> Self:
        process = copy.copy(self)
        process.gaussian = self.gaussian.to(device)
        process._tables = self._tables.to(device)
        if self.sizes:
            process.categorical = self.categorical.to(device)
        return process

    def _compute_loss(self, inputs: ScoringInputs) -> Tensor:
        """Return the weighted sum of the symbols', the numbers' and the estimates' losses."""
        require(inputs.mask is None, "`loss_mask` does not apply to a table.")
        network = inputs.network
        x0 = inputs.x0
        rng = inputs.rng
        condition = _parse_condition(inputs.condition)
        numbers, symbols = self._split_row(x0)
        uniform_device = get_float64_device(x0.device)
        # Half of the rows observe nothing, as in sampling; the others, a uniform fraction.
        fraction = 2 * rng.uniform((len(x0), 1), uniform_device) - 1
        observed = (rng.uniform(numbers.shape, uniform_device) < fraction).to(x0.device)
        total = x0.new_zeros(())
        if self.sizes:
            adapter = self._adapt_to_symbols(network, x0.device)
            given = _make_symbol_condition(numbers, observed, condition)
            symbol_loss = self.categorical.loss(adapter, symbols, given, seed=rng)
            total = total + len(self.sizes) * symbol_loss
        if self.numbers:
            adapter = self._adapt_to_numbers(network, numbers, observed, symbols, condition)
            number_loss = self.gaussian.loss(adapter, numbers, seed=rng)
            total = total + NUMBER_WEIGHT * self.numbers * number_loss
        if self.quantiles is not None:
            estimate_loss = self._compute_estimate_loss(network, x0, condition, rng)
            total = total + ESTIMATE_WEIGHT * estimate_loss
        return total / x0.shape[1]

    def _compute_estimate_loss(
        self, network: Network, x0: Tensor, condition: Condition | None, rng: RandomStream
    ) -> Tensor:
        """Hide random cells. Return the squared errors and cross-entropies, scaled to a row's."""
        tables = self._tables.to(x0.device)
        numbers, symbols = self._split_row(x0)
        flags = x0[:, x0.shape[1] - len(tables.optional_numbers) :]
        is_missing_number = torch.zeros_like(numbers, dtype=torch.bool)
        is_missing_number[:, tables.optional_numbers] = flags == 1
        is_missing_symbol = (symbols < 0) | ((symbols == 0) & tables.means_missing[:, 0])
        is_ignored = torch.cat([is_missing_number, is_missing_symbol], dim=1) | tables.is_flag

        # Most rows to fill lack few cells, but some lack all.
        uniform_device = get_float64_device(x0.device)
        uniform = rng.uniform((len(x0), 1), uniform_device)
        fraction = MIN_HIDDEN_FRACTION + (1 - MIN_HIDDEN_FRACTION) * uniform**3
        mean_fraction = (1 + 3 * MIN_HIDDEN_FRACTION) / 4
        is_target = (rng.uniform(x0.shape, uniform_device) < fraction).to(x0.device) & ~is_ignored
        means, logits = self._predict_cells(network, x0, is_target | is_ignored, condition, tables)

        indices = torch.bucketize(numbers.contiguous(), tables.grid_edges)
        errors = means - tables.standardized_quantiles.gather(0, indices)
        squared_error = (errors.square() * is_target[:, : self.numbers]).sum()
        nll = compute_cross_entropy(logits, symbols, is_target[:, self.numbers :]).sum()
        return (squared_error + nll) / (len(x0) * mean_fraction)

    @torch.no_grad()
    def estimate(
        self,
        network: Network,
        known: Tensor,
        gaps: Tensor,
        condition: NetworkCondition | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Predict each cell from the cells outside `gaps`, given that it is not missing.

        Args:
            network: Called once, in evaluation mode.
            known: Encoded rows, shape (rows, columns).
            gaps: True at the cells to ignore, with the same shape.
            condition: A `Condition` with one row for each.

        Returns:
            The numbers' means in the data's units, shape (rows, numbers), and the symbols'
            probabilities, shape (rows, symbols, largest size). Both are on the CPU.
        """
        require(self.quantiles is not None, "`estimate` needs a process with `quantiles`.")
        tables = self._tables.to(known.device)
        means, logits = self._predict_cells(
            in_evaluation_mode(network), known, gaps, _parse_condition(condition), tables
        )
        return self._means + self._scales * means.cpu(), logits.softmax(2).cpu()

    def _predict_cells(
        self,
        network: Network,
        x: Tensor,
        gaps: Tensor,
        condition: Condition | None,
        tables: _ColumnTables,
    ) -> tuple[Tensor, Tensor]:
        """Return standardized means and logits. The network sees no flag."""
        gaps = gaps | tables.is_flag
        numbers, symbols = self._split_row(x)
        observed = ~gaps[:, : self.numbers]
        row = self._join_row(numbers * observed, symbols.masked_fill(gaps[:, self.numbers :], -1))
        time = x.new_full((len(x),), ESTIMATE_TIME)
        output = network(row, time, pack_observed(observed, condition)).float()
        logits = tables.select_logits(output, tables.is_padding | tables.means_missing)
        # Negated, as the velocity of pure noise is, so that the two tasks share output weights.
        return -output[:, : self.numbers], logits

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        """Return the sum of the bounds on -log p(numbers | symbols) and -log p(symbols)."""
        rng = inputs.rng
        network = in_evaluation_mode(inputs.network)
        condition = _parse_condition(inputs.condition)
        numbers, symbols = self._split_row(inputs.x0)
        observed = torch.zeros_like(numbers, dtype=torch.bool)
        calls = calls // 2 if self.numbers and self.sizes else calls
        bounds = []
        if self.numbers:
            adapter = self._adapt_to_numbers(network, numbers, observed, symbols, condition)
            bounds.append(self.gaussian.bound(adapter, numbers, exact=exact, calls=calls, seed=rng))
        if self.sizes:
            adapter = self._adapt_to_symbols(network, symbols.device)
            given = _make_symbol_condition(numbers, observed, condition)
            bounds.append(
                self.categorical.bound(adapter, symbols, given, exact=exact, calls=calls, seed=rng)
            )
        if len(bounds) == 1:
            return bounds[0]
        first, second = bounds
        steps = torch.cat([first.steps, second.reconstruction[:, None], second.steps], dim=1)
        variance = first.variance + second.variance
        return replace(first, steps=steps, variance=variance, calls=first.calls + second.calls)

    def plan_sampling(
        self, config: SamplerConfig, shape: Sequence[int], *, is_filling: bool
    ) -> SamplingPlan:
        """Plan to unmask the symbols one by one, then denoise the numbers.

        `temperature` and `top_p` apply to the symbols; `steps`, `sampler` and `noise` to the
        numbers; `guidance` to both.
        """
        config.allow_only("steps", "sampler", "temperature", "top_p", "guidance", context="a table")
        guidance = 1.0 if config.guidance is None else config.guidance
        require(0 <= guidance < math.inf, f"`guidance={guidance}` must be 0 or more, and finite.")
        # The network is conditioned on the known numbers, so their sampler does no filling.
        number_config = SamplerConfig(steps=config.steps, sampler=config.sampler)
        number_plan = self.gaussian.plan_sampling(number_config, (self.numbers,), is_filling=False)
        descriptions = [number_plan.description] if self.numbers else []
        symbol_plan = None
        if self.sizes:
            symbol_config = SamplerConfig(temperature=config.temperature, top_p=config.top_p)
            symbol_plan = self.categorical.plan_sampling(
                symbol_config, (len(self.sizes),), is_filling=True
            )
            descriptions.insert(0, "random-order sampler for categories")
        run = partial(self._run_samplers, symbol_plan, number_plan, guidance)
        return SamplingPlan(" and the ".join(descriptions), run)

    @torch.no_grad()
    def _run_samplers(
        self,
        symbol_plan: SamplingPlan | None,
        number_plan: SamplingPlan,
        guidance: float,
        network: Network,
        inputs: SamplingInputs,
    ) -> Iterator[Tensor]:
        require(
            inputs.classifier is None,
            "A table takes no classifier. Fix its columns with `where` instead.",
        )
        condition = _parse_condition(inputs.condition)
        rng = inputs.rng
        device = inputs.device
        network = in_evaluation_mode(network)
        if guidance != 1:
            require(
                condition is not None,
                f"`guidance={guidance}` does not apply to a table without a `condition`.",
            )
            network = _apply_guidance(network, guidance)
        known = torch.zeros(inputs.shape, device=device) if inputs.known is None else inputs.known
        gaps = torch.ones_like(known, dtype=torch.bool) if inputs.gaps is None else inputs.gaps
        numbers, symbols = self._split_row(known)
        observed = ~gaps[:, : self.numbers]
        if symbol_plan is not None:
            symbol_inputs = SamplingInputs(
                shape=tuple(symbols.shape),
                rng=RandomStream(*rng.key, "symbols", first=rng.first, indices=rng.indices),
                device=device,
                condition=_make_symbol_condition(numbers, observed, condition, inputs.avoid),
                known=symbols,
                gaps=gaps[:, self.numbers :],
            )
            for symbols in symbol_plan.run(self._adapt_to_symbols(network, device), symbol_inputs):
                yield torch.cat([numbers, symbols], dim=1)
            if observed.all():
                return
        noise = rng.normal(numbers) if inputs.noise is None else inputs.noise[:, : self.numbers]
        number_inputs = SamplingInputs(tuple(numbers.shape), rng, device, noise=noise)
        adapter = self._adapt_to_numbers(network, numbers, observed, symbols, condition)
        for state in number_plan.run(adapter, number_inputs):
            yield torch.cat([numbers.where(observed, state), symbols], dim=1)

    def _split_row(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, : self.numbers], x[:, self.numbers :].long()

    def _join_row(self, numbers: Tensor, symbols: Tensor) -> Tensor:
        """Return the network's input, in which a negative symbol becomes the mask."""
        return torch.cat([numbers, symbols.masked_fill(symbols < 0, self.mask)], dim=1)

    def _adapt_to_symbols(self, network: Network, device: Device) -> Network:
        """Return the categorical process's network, which takes a `_make_symbol_condition`."""
        tables = self._tables.to(device)

        def predict_logits(symbols: Tensor, time: Tensor, condition: Condition) -> Tensor:
            fields = dict(condition.fields)
            row = self._join_row(fields.pop(_NUMBERS).values, symbols)
            avoid = fields.pop(_AVOID, None)
            given = Condition(fields) if len(fields) > 1 else fields[OBSERVED].values
            output = network(row, torch.full_like(time, SYMBOL_TIME), given)
            is_excluded = tables.is_padding
            if avoid is not None:
                categories = torch.arange(self.mask, device=device)
                is_excluded = is_excluded | (avoid.values[..., None] == categories)
            return tables.select_logits(output.float(), is_excluded)

        return predict_logits

    def _adapt_to_numbers(
        self,
        network: Network,
        numbers: Tensor,
        observed: Tensor,
        symbols: Tensor,
        condition: Condition | None,
    ) -> Network:
        """Return the Gaussian process's network, whose velocity is exact where `observed`."""
        given = pack_observed(observed, condition)

        def predict_velocity(xt: Tensor, time: Tensor, _: None) -> Tensor:
            output = network(self._join_row(numbers.where(observed, xt), symbols), time, given)
            a, b = scales(time)
            exact_velocity = combine_linearly(a / b, xt, -1 / b, numbers)
            return exact_velocity.where(observed, output[:, : self.numbers])

        return predict_velocity


def _parse_condition(condition: NetworkCondition | None) -> Condition | None:
    if isinstance(condition, Tensor):
        raise InputError("A table takes no tensor as its condition, only a Condition of fields.")
    return condition


def _make_symbol_condition(
    numbers: Tensor, observed: Tensor, condition: Condition | None, avoid: Tensor | None = None
) -> Condition:
    """Return what each row's symbols depend on. The categorical process slices it by row."""
    tensors = {_NUMBERS: numbers.masked_fill(~observed, 0), OBSERVED: observed}
    if avoid is not None:
        tensors[_AVOID] = avoid
    fields = Condition.from_tensors(**tensors).fields
    return Condition(fields if condition is None else condition.fields | fields)


def _apply_guidance(network: Network, scale: float) -> Network:
    """Return the network u + γ (c - u), for velocities and logits alike. u sees the same cells."""

    def call_guided_network(x: Tensor, time: Tensor, given: Condition) -> Tensor:
        # An absent field keeps its values, and the network reads the mask's in either case.
        conditional, unconditional = call_with_and_without_condition(network, x, time, given)
        return torch.lerp(unconditional, conditional, scale)

    return call_guided_network
