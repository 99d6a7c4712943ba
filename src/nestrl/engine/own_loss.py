"""A researcher's own loss, in place of `objective.token_losses`."""

import torch
from torch import Tensor

from nestrl.engine.objective import TokenLoss
from nestrl.store.user_method import UserMethod
from nestrl.store.user_module import UserFunction

_CURE = "return a finite loss for each token, which is a differentiable function of logprobs"


def own_loss(found: UserFunction, seconds: float) -> TokenLoss:
    """The function, checked at every call. It is first tried on a few made-up tokens."""
    method = UserMethod(found, "logprobs, old_logprobs, advantages", seconds)

    def losses(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
        # Apart from the model's graph, so that a NaN is known to be the function's own.
        given = logprobs.detach().requires_grad_()
        own = method(given, old_logprobs.clone(), advantages.clone())
        if not (isinstance(own, Tensor) and own.shape == given.shape and own.requires_grad):
            method.refuse(own, _CURE)
        (slopes,) = torch.autograd.grad(own.sum(), given, materialize_grads=True)
        if logprobs.isfinite().all() and not (own.isfinite().all() and slopes.isfinite().all()):
            method.refuse(own.detach(), _CURE)
        return own.detach() + slopes * (logprobs - logprobs.detach())

    losses(*torch.tensor([[-0.5, -2.0, -1.0], [-0.6, -2.0, -0.9], [1.0, -0.5, -0.5]]))
    return losses
