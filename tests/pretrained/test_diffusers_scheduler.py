import diffusers
import numpy as np
import pytest
import torch
from checkpoints import save_diffusers_unet

import backdrift
from backdrift import InputError
from backdrift.pretrained.diffusers_scheduler import build_export_scheduler, convert_scheduler

# diffusers' schedulers call np.array on tensors.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("DDPMScheduler", {"beta_schedule": "sigmoid"}),
        ("DDPMScheduler", {"trained_betas": [0.1, 0.5, 0.9]}),
        ("DDIMScheduler", {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}),
        ("DDIMScheduler", {"clip_sample": False, "clip_sample_range": 2.0}),
        ("PNDMScheduler", {"rescale_betas_zero_snr": True, "thresholding": True}),
        ("DPMSolverMultistepScheduler", {"beta_schedule": "squaredcos_cap_v2"}),
        ("UniPCMultistepScheduler", {"beta_schedule": "scaled_linear"}),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous"}),
        ("EulerAncestralDiscreteScheduler", {}),
        ("HeunDiscreteScheduler", {}),
        ("HeunDiscreteScheduler", {"beta_schedule": "exp"}),
        ("LMSDiscreteScheduler", {}),
    ],
)
def test_process_and_export_have_the_betas_of_the_scheduler_class(class_name, config):
    expected = getattr(diffusers, class_name).from_config(config).betas
    process, arguments = convert_scheduler(config | {"_class_name": class_name})
    torch.testing.assert_close(process.schedule.betas.float(), expected)
    exported = build_export_scheduler(arguments)
    torch.testing.assert_close(exported.betas, expected)
    assert exported.config.num_train_timesteps == len(expected)


def test_only_a_class_that_clips_reads_clip_sample():
    for class_name, expected in {"DDIMScheduler": True, "PNDMScheduler": False}.items():
        process, arguments = convert_scheduler({"_class_name": class_name, "clip_sample": True})
        assert process.clip == arguments["clip_sample"] == expected


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("EulerDiscreteScheduler", {"timestep_type": "continuous"}),
        ("UniPCMultistepScheduler", {"use_flow_sigmas": True}),
        ("DDPMScheduler", {"variance_type": "learned"}),
        ("DDPMScheduler", {"clip_sample_range": 2.0}),
        ("DDPMScheduler", {"beta_schedule": "cubic"}),
    ],
)
def test_unsupported_setting_is_refused_with_its_value(class_name, config):
    (value,) = config.values()
    with pytest.raises(InputError, match=str(value)):
        convert_scheduler(config | {"_class_name": class_name, "prediction_type": "v_prediction"})


@pytest.mark.parametrize("config", [{"steps_offset": 1}, {"variance_type": "fixed_large_log"}])
def test_exported_scheduler_samples_at_the_default_step_count(tmp_path, config):
    save_diffusers_unet(tmp_path / "base", **config)
    backdrift.load(tmp_path / "base").export(tmp_path / "exported")
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path / "exported")
    # 1,000 calls of the U-Net would be slow, and the scheduler alone is under test.
    output = diffusers.models.unets.unet_2d.UNet2DOutput
    pipeline.unet.forward = lambda sample, timestep: output(sample)
    assert np.isfinite(pipeline(output_type="np").images).all()


@pytest.mark.parametrize(("spacing", "step_count"), [("linspace", 4), ("trailing", 3)])
def test_ddim_on_an_uneven_grid_matches_first_order_dpm_solver(tmp_path, spacing, step_count):
    unet = save_diffusers_unet(tmp_path, clip_sample=False, prediction_type="v_prediction")
    ddim = diffusers.DDIMScheduler(timestep_spacing=spacing)
    ddim.set_timesteps(step_count)
    solver = diffusers.DPMSolverMultistepScheduler(solver_order=1, prediction_type="v_prediction")
    solver.set_timesteps(timesteps=ddim.timesteps.tolist())
    noise = torch.randn(2, 3, 8, 8, generator=torch.manual_seed(1))
    expected = noise
    for timestep in solver.timesteps:
        expected = solver.step(unet(expected, timestep).sample, timestep, expected).prev_sample
    model = backdrift.load(tmp_path, device="cpu")
    options = {"sampler": "ddim", "steps": step_count, "spacing": spacing, "noise": noise}
    actual = model.process.sample(model.network, noise.shape, **options)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
