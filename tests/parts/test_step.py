"""The reusable parts, with plain modules and no Config."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_model import flat, losses, setting
from torch import nn

from diffusion_kit import UserError
from diffusion_kit.ema import EMA
from diffusion_kit.step import Step


@given(st.integers(1, 12), st.integers(1, 14), st.sampled_from([None, 0.1, 100.0]))
def test_any_split_is_the_plain_update(count, micro_batch, limit):
    model, samples = setting(count)
    plain = copy.deepcopy(model)
    result = Step(model, torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=limit)(
        samples, losses(model), micro_batch
    )

    loss = losses(plain)(samples).mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), limit or math.inf).item()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(flat(model), flat(plain))
    expected = (loss.item(), norm, min(norm, limit or math.inf))
    assert (result.loss, result.grad_norm, result.clipped_grad_norm) == pytest.approx(expected, rel=1e-4)


def test_things_happen_once_and_in_order():
    model, samples = setting()
    optimizer, events = torch.optim.SGD(model.parameters(), 0.1), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def norm():
        return round(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), 4)

    def loss_fn(rows):
        events.append(len(rows))
        return losses(model)(rows)

    optimizer.register_step_pre_hook(lambda *_: events.append(("step", norm(), scheduler.last_epoch)))
    hooks = [lambda name=name: events.append((name, scheduler.last_epoch)) for name in ("first", "second")]
    scaler = torch.amp.GradScaler("cpu")
    result = Step(model, optimizer, max_grad_norm=0.1, scheduler=scheduler, after_update=hooks, scaler=scaler)(
        samples, loss_fn, 3
    )
    assert events == [3, 3, 1, ("step", 0.1, 0), ("first", 1), ("second", 1)] and result.lr == 0.1


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_done_again_and_moves_nothing(fused):
    def run(scale):
        model, samples = setting()
        optimizer, ema = torch.optim.AdamW(model.parameters(), 0.01, fused=fused), EMA(model.parameters())
        scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler("cpu", scale)
        step = Step(model, optimizer, max_grad_norm=0.1, scheduler=scheduler, after_update=[ema.update], scaler=scaler)
        result = step(samples, losses(model, torch.float16), 3)
        assert scheduler.last_epoch == ema.state_dict()["updates"] == optimizer.state[model[0].bias]["step"] == 1
        return result, flat(model), step

    result, weights, step = run(2.0**24)
    lowered = step.state_dict()["scaler"]["scale"]
    assert result.overflows > 0 and lowered == 2.0 ** (24 - result.overflows)
    calm, same, other = run(lowered)
    assert calm.overflows == 0 and torch.equal(weights, same) and calm.grad_norm == result.grad_norm

    other = run(2.0)[2]
    other.load_state_dict(step.state_dict())
    assert other.state_dict() == step.state_dict()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("poison", [lambda loss: loss * math.nan, lambda loss: (loss - loss.detach()).sqrt()])
def test_what_is_not_finite_moves_nothing(scaled, poison):
    model, samples = setting()
    before, calls, scaler = flat(model), [], torch.amp.GradScaler("cpu", enabled=scaled)
    step = Step(model, torch.optim.AdamW(model.parameters()), after_update=[lambda: calls.append(1)], scaler=scaler)
    scale = scaler.get_scale()
    assert not step(samples, lambda rows: poison(losses(model)(rows)), 3).updated
    assert torch.equal(flat(model), before) and not calls and scaler.get_scale() == scale
    assert step(samples, losses(model), 3).updated


def test_a_failed_update_leaves_no_gradient_for_the_next():
    model, samples = setting()
    fresh = copy.deepcopy(model)
    step = Step(model, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ZeroDivisionError):
        step(samples, lambda rows: losses(model)(rows) if len(rows) == 3 else 1 / 0, 3)
    assert step(samples, losses(model)) == Step(fresh, torch.optim.SGD(fresh.parameters(), 0.1))(samples, losses(fresh))


def test_a_mean_loss_is_refused():
    model, samples = setting()
    with pytest.raises(UserError, match="one loss a sample"):
        Step(model, torch.optim.SGD(model.parameters(), 0.1))(samples, lambda rows: losses(model)(rows).mean(), 3)


def test_ema_is_diffusers_with_warm_up():
    from diffusers.training_utils import EMAModel

    model, _ = setting()
    ours = EMA(model.parameters(), max_decay=0.8, gamma=2, delay=3)
    theirs = EMAModel(model.parameters(), decay=0.8, inv_gamma=2, update_after_step=3, use_ema_warmup=True)
    for _ in range(40):
        for p in model.parameters():
            p.data += torch.randn_like(p)
        ours.update()
        theirs.step(model.parameters())
    torch.testing.assert_close(ours.state_dict()["shadows"], theirs.shadow_params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ema_keeps_fp32_of_what_learns_and_restores_the_bits(dtype):
    model = setting()[0].to(dtype)
    model[0].requires_grad_(False)
    ema = EMA(model.parameters())
    for _ in range(3):
        model[2].weight.data += 0.37
        ema.update()
    before, shadows = flat(model), ema.state_dict()["shadows"]
    assert [(shadow.dtype, shadow.shape) for shadow in shadows] == [(torch.float32, (4, 8)), (torch.float32, (4,))]
    with pytest.raises(ZeroDivisionError), ema.applied():
        assert torch.equal(model[2].weight, shadows[0].to(dtype)) and not torch.equal(flat(model), before)
        raise ZeroDivisionError
    assert torch.equal(flat(model), before) and flat(model).dtype == dtype

    other = EMA(model.parameters())
    other.load_state_dict(ema.state_dict())
    assert other.decay == ema.decay and torch.equal(other.state_dict()["shadows"][0], shadows[0])
    with pytest.raises(UserError, match="other parameters"):
        EMA(setting()[0].parameters()).load_state_dict(ema.state_dict())


def test_several_optimizers_are_clipped_and_stepped_together():
    def weights(optimizers_of, micro_batch):
        torch.manual_seed(0)
        model, rows = nn.Linear(4, 4), torch.randn(7, 4) * 3
        optimizers = optimizers_of(model)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        step = Step(model, optimizers, max_grad_norm=0.1, scheduler=schedulers)
        for _ in range(3):
            step(rows, lambda rows: model(rows).square().mean(1), micro_batch)
        before = model.weight.clone(), model.bias.clone()
        assert not step(rows, lambda rows: model(rows).mean(1) * torch.nan).updated
        torch.testing.assert_close(before, (model.weight, model.bias), atol=0, rtol=0)
        return before

    together = weights(lambda model: [torch.optim.SGD(model.parameters(), 0.1)], 7)
    torch.testing.assert_close(
        weights(lambda model: [torch.optim.SGD([p], 0.1) for p in model.parameters()], 3), together
    )


def test_optimizers_that_share_a_parameter_are_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(UserError, match="stepped twice"):
        Step(model, [torch.optim.SGD(model.parameters()), torch.optim.AdamW([model.bias])])
