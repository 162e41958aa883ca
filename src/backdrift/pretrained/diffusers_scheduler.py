"""Convert between diffusers' scheduler configs and Gaussian processes."""

import inspect
import warnings
from collections.abc import Sequence

from backdrift.data.hub import JsonObject, LibraryObject, summarize_error
from backdrift.gaussian import GaussianDiffusion, Levels, Schedule
from backdrift.runtime.errors import InputError, import_extra, require

_PREDICTIONS = frozendict(epsilon="eps", sample="x0", v_prediction="v")
_VARIANCES = frozendict(
    fixed_small="small",
    fixed_small_log="small",
    fixed_large="large",
    fixed_large_log="large",
    learned_range="learned",
)
_SCHEDULERS = (
    *(f"{name}Scheduler" for name in ("DDPM", "DDIM", "PNDM")),
    *(f"{name}MultistepScheduler" for name in ("DPMSolver", "UniPC")),
    *(f"{name}DiscreteScheduler" for name in ("Euler", "EulerAncestral", "Heun", "LMS")),
)


def require_supported[Value](config: JsonObject, name: str, supported: Sequence[Value]) -> Value:
    """Return `config[name]` (None if absent), or raise an InputError if it is not supported."""
    value = config.get(name)
    require(value in supported, f"The checkpoint's setting {name} = {value!r} is not supported.")
    return supported[supported.index(value)]


def convert_scheduler(config: JsonObject) -> tuple[GaussianDiffusion, JsonObject]:
    """Return the process that a scheduler config describes, and its DDPMScheduler arguments."""
    diffusers = import_extra("diffusers", "pretrained")
    scheduler_class = getattr(diffusers, require_supported(config, "_class_name", _SCHEDULERS))
    legacy_prediction = "epsilon" if config.get("predict_epsilon", True) else "sample"
    config = {"prediction_type": legacy_prediction} | config
    # Each class has its own defaults, and ignores keys left over from other classes.
    arguments = {
        name: config.get(name, parameter.default)
        for name, parameter in inspect.signature(scheduler_class).parameters.items()
    }
    # The variance type also fixes the network's output channels, whichever class samples.
    variance_type = {"variance_type": config.get("variance_type") or "fixed_small"}
    variance = _VARIANCES[require_supported(variance_type, "variance_type", tuple(_VARIANCES))]
    predict = _PREDICTIONS[require_supported(config, "prediction_type", tuple(_PREDICTIONS))]
    if predict == "v":  # Only then does diffusers pass log(σ) / 4 in place of the timestep.
        require_supported(config, "timestep_type", [None, "discrete"])
    require_supported(arguments, "thresholding", [None, False])
    require_supported(arguments, "use_flow_sigmas", [None, False])
    clip = bool(arguments.get("clip_sample"))
    if clip:
        require_supported(arguments, "clip_sample_range", [1.0])
    try:
        # Several constructors convert tensors to arrays in a way that NumPy deprecates.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            betas = scheduler_class(**arguments).betas
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot use the scheduler config: {summarize_error(error)}") from error

    process = GaussianDiffusion(
        Schedule.from_betas(betas),
        predict,
        variance=variance,
        levels=Levels.of_bits(8),
        clip=clip,
        clock="timestep",
        decoder_variance="posterior",
    )
    ddpm_names = inspect.signature(diffusers.DDPMScheduler).parameters
    ddpm_arguments = {name: value for name, value in arguments.items() if name in ddpm_names}
    ddpm_arguments |= variance_type | {"clip_sample": clip, "num_train_timesteps": len(betas)}
    if arguments["beta_schedule"] == "exp":  # DDPMScheduler does not implement it.
        ddpm_arguments["trained_betas"] = betas.tolist()
    return process, ddpm_arguments


def build_export_scheduler(config: JsonObject) -> LibraryObject:
    """Return a DDPMScheduler that can sample at every step count, from a saved scheduler config."""
    scheduler_class = import_extra("diffusers", "pretrained").DDPMScheduler
    names = inspect.signature(scheduler_class).parameters
    arguments = {name: value for name, value in config.items() if name in names}
    # With as many steps as timesteps, an offset indexes past the end of the schedule.
    arguments["steps_offset"] = 0
    # With "fixed_large_log", DDPMScheduler takes the square root of a negative logarithm.
    arguments["variance_type"] = arguments["variance_type"].removesuffix("_log")
    return scheduler_class(**arguments)
