"""All that a program can see of its variables and of its model, as a flat dict."""

import torch
from torch import Tensor, nn

# Autograd promises neither the strides of these, nor memory of their own.
_GRADIENTS = "g[", "notes["


def observe(variables):
    seen, owners = {}, {}

    def visit(name, value):
        if isinstance(value, Tensor):
            visit_tensor(name, value)
        elif isinstance(value, nn.Module):
            for key, item in (*value.named_parameters(), *value.named_buffers()):
                visit(f"{name}.{key}", item)
            for key in sorted(vars(value).keys() - _MODULES_OWN):
                visit(f"{name}.{key}", vars(value)[key])
        elif isinstance(value, dict | list | tuple):
            keys = seen[f"the keys of {name}"] = sorted(_keys(value))
            for key in keys:
                visit(f"{name}[{key!r}]", value[key])
        elif isinstance(value, int | float | str | None):
            seen[f"the kind of {name}"] = value

    def visit_tensor(name, tensor):
        seen[f"the kind of {name}"] = tensor.dtype, tensor.layout, tuple(tensor.shape)
        plain = tensor.detach()
        if type(plain) is not Tensor:
            plain = plain.as_tensor()  # PyG's Index
        if tensor.is_sparse:
            # An optimiser moves the rows that are listed, even by a gradient of zero.
            seen[f"the rows of {name}"] = plain.coalesce().indices().tolist()
        seen[name] = plain.to_dense().numpy().copy()
        if is_gradient(name):
            return
        seen[f"{name}.requires_grad"] = tensor.requires_grad
        seen[f"{name}.is_leaf"] = tensor.is_leaf
        if tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            seen[f"the strides of {name}"] = [stride for size, stride in steps if size > 1]
            memory = plain.untyped_storage().data_ptr()
            seen[f"the first to share {name}'s memory"] = owners.setdefault(memory, name)
        if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad):
            visit(f"{name}.grad", tensor.grad)

    with torch.no_grad():
        for name, value in variables.items():
            visit(name, value)
    seen["torch.is_grad_enabled()"] = torch.is_grad_enabled()
    return seen


def is_gradient(name):
    return name.startswith(_GRADIENTS) or name.endswith(".grad")


def _keys(container):
    return container if isinstance(container, dict) else range(len(container))


_MODULES_OWN = {*vars(nn.Module())}
