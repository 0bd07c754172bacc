"""`noise_range` keeps the density's shape, for every objective."""

import pytest
import torch
from checks import check_split
from helpers import assert_identical, go, quick, stop_at
from internals import config_from, make_parser, make_plan, training_objective

from diffusion_kit import Config, UserError, train


@pytest.mark.parametrize("shares", [(0.3, 0.8), (0, 0.25), (0.9, 1)])
@pytest.mark.parametrize(
    "settings",
    [
        {"model": "practice-sd"},
        {"model": "practice-sd3"},
        {"model": "practice-sd3", "timestep_sampling": "mode"},
        {"model": "untrained-flux2"},
        {"model": "untrained-cogvideox"},
    ],
    ids=str,
)
def test_it_draws_what_rejection_would_keep(settings, shares):
    family = make_plan(quick(**settings, noise_range=shares)).method.family
    zeros, quantiles = torch.zeros(20_001, 1, 8, 8), torch.linspace(0, 1, 20_001)
    whole, limited = (
        objective(zeros, zeros, quantiles).timesteps.double() / 1000
        for objective in (family.objective(), training_objective(family))
    )
    kept = whole[(shares[0] <= whole) & (whole <= shares[1])]
    assert shares[0] <= limited.min() and limited.max() <= shares[1]
    deciles = torch.linspace(0.1, 0.9, 9, dtype=torch.float64)
    torch.testing.assert_close(limited.quantile(deciles), kept.quantile(deciles), atol=2e-3, rtol=0)


def test_a_run_sees_only_those_levels_and_keeps_the_promise():
    config, seen = quick(noise_range="0.6, 0.7"), []

    def loss(prediction, target, timesteps):
        seen.append(timesteps)
        return (prediction - target).square()

    train(config.replace(out="watched"), progress=False, loss=loss)
    levels = torch.cat(seen[-4:])
    assert len(levels) == 12 and 600 <= levels.min() < levels.max() < 700
    straight = check_split(config, micro_batch=1)
    go(config.replace(out="stopped"), stop_at(2))
    assert_identical(straight, go(Config.load("stopped/config.toml")))


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ((0.8, 0.2), "below the second"),
        ((0, 500), "less than or equal to 1"),
        ("0.5", "two numbers"),
        ((0.5001, 0.5002), "Widen"),
    ],
)
def test_a_wrong_range_is_refused_by_the_plan(shares, message):
    with pytest.raises(UserError, match=message):
        make_plan(quick(model="practice-sd", noise_range=shares))


def test_the_flag():
    assert config_from(make_parser().parse_args(["train", "--noise-range", "0.5", "1"])).noise_range == (0.5, 1)
