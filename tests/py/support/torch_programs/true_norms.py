"""Norms by their formulas, for where eager's own are inexact.

Its third derivatives hold the mean and variance fixed, and its batch norm of equal rows is only
nearly 0, which a `relu` turns into a whole gradient.
"""

import torch
import torch.nn.functional as F


def use_true_norms(monkeypatch):
    eagers_batch_norm, eagers_layer_norm = F.batch_norm, F.layer_norm

    def batch_norm(x, means, variances, weight, bias, training, momentum, eps):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not training):
            found = eagers_batch_norm(x, means, variances, weight, bias, training, momentum, eps)
        return _standardised(x, 0, eps) * weight + bias if training else found

    def layer_norm(x, shape, eps=1e-5):
        return (
            _standardised(x, -1, eps) if x.requires_grad else eagers_layer_norm(x, shape, eps=eps)
        )

    monkeypatch.setattr(F, "batch_norm", batch_norm)
    monkeypatch.setattr(F, "layer_norm", layer_norm)


def _standardised(x, axis, eps):
    centred = x - x.mean(axis, keepdim=True)
    return centred * (centred.square().mean(axis, keepdim=True) + eps).rsqrt()
