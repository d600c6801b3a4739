"""What a model is made of.

`n` and `m` have a row for each node, and `e` and `f` one for each edge. `i` and `j` give a node for
each edge, and `mask` picks edges. A step makes `N`, which is like `n`, or `E`, which is like `e`.
It may also make `L`, a leaf or an alias, which the model returns.
"""

# ruff: noqa: E501

LAYERS = {
    "weight": "nn.Parameter(rows(3))",
    "table": "nn.Embedding(8, 3).double()",
    "sparse": "nn.Embedding(8, 3, sparse=True).double()",
    "padded": "nn.Embedding(8, 3, sparse=True, padding_idx=1, max_norm=1.5).double()",
    "bag": "nn.EmbeddingBag(8, 3, sparse=True).double()",
    "norm": "nn.BatchNorm1d(3).double()",
    "total": "nn.Buffer(rows(1))",
    "steps": "nn.Buffer(torch.tensor(0))",
    "temperature": "1.0",
    "calls": "0",
    "extra": "0",
}

# Each group is as likely as its weight says, however many steps it has. A step of one assignment
# with no effect can be wrapped.
LOOKUPS = [
    "E = {n}[{i}]",
    "E = {n}[{i}] * {e}",
    "E = {n}.index_select(0, {i}) * {e}",
    "E = {n}.t()[:, {i}].t()",
    "E = {n}.gather(0, {i}[:, None].expand(-1, 3))",
    "E = ({n}[{i}] - {m}[{j}]).square()",
    "E = {n}[{i}] @ self.weight",
    "E = F.softplus(torch.cat([{n}[{i}], {e}], 1) @ self.weight.repeat(2, 1))",
    "E = ({e}[:, None] @ ({n}[:, :, None] * self.weight)[{i}]).squeeze(1).tanh()",
    "E = Lookup.apply({n}, {i})",
]
TABLES = [
    "E = self.table({i}).sin()",
    "E = self.table({i}) * self.table({j})",
    "E = self.sparse({i})",
    "E = self.sparse({i}) * self.sparse({j})",
    "E = self.sparse({i}).tanh() + {e}",
    "E = self.bag(torch.stack([{i}, {j}], 1))",
    "E = self.padded({i})\nE = E * {e}",
]
SCATTERS = [
    "N = {n}.index_add(0, {i}, {e})",
    "N = torch.zeros_like({n}).index_add(0, {i}, {m}[{j}] * {e})",
    "N = {e}.new_zeros({n}.shape).scatter_add(0, {i}[:, None].expand_as({e}), {e} * {f})",
    "N = ({n} * 1).index_put_(({i},), {e}, accumulate=True)",
    "N = {n}.scatter_reduce(0, {i}[:, None].expand(-1, 3), {e}, 'mean')",
    "N = {n}.scatter_reduce(0, {i}[:, None].expand(-1, 3), {e}.detach().round() + ({e} - {e}.detach()), 'amax')",
    "N = {n}.index_add(0, {i}, F.linear({e}, self.weight, self.weight[0]))",
    "N = {n}.index_add(0, {i}, ({m}[{j}] @ self.weight).relu())",
    "N = idxc.scatter.scatter_max({e}, {i}, 0, out={e}.new_zeros({n}.shape))[0]",
    "N = idxc.scatter.scatter_add({e}, {i}, 0, out={n} * 1)",
    "N = idxc.scatter.scatter_mean({e}, {i}, 0, dim_size={n}.shape[0])",
    "E = idxc.scatter.scatter_softmax({e}, {i}, 0, dim_size={n}.shape[0])",
    "N = {n} * 1\nidxc.scatter.scatter_min({e}, {i}, 0, out=N)",
]
DENSE = [
    "E = ({e} @ self.weight).tanh()",
    "N = {n} @ self.weight",
    "E = ({e} - {f}).tanh()",
    "N = ({n} + {m}).sin()",
    "E = {e}.sin() * {f}.sum(-1, keepdim=True).sigmoid()",
    "E = torch.cat([{e}[:, 2:], {f}[:, :2]], 1)",
    "E = torch.cat({e}.split(2, 1)[::-1], 1)",
    "E = {e}.softmax(-1) + torch.ones_like({f})",
    "N = {n}.cumsum(0) / {n}.size(0)",
    "N = {n} * {e}.mean(0)",
    "N = {n}.t().contiguous().t()[:, :]",
    "E = {e}.detach() * {f}",
    "E = F.dropout({e}, 0.3)",
    "E = {e} + ({f}.detach().round() + ({f} - {f}.detach())).max(1, keepdim=True)[0]",
    "E = {e}.sort(1).values + {f}.square().add(1).lgamma()",
    "E = Halved.apply({e}, {f})",
    "E = {e} * F.binary_cross_entropy({f}.sigmoid(), labels, reduction='none')",
]
NORMS = [
    "E = self.norm({e})",
    "N = self.norm({n})",
    "E = self.norm({n}[{i}]).relu()",
    "N = F.layer_norm({n}, (3,)) + {m}.softmax(-1)",
    "E = F.normalize({e} + 1)",
    "E = {e} * ({n}[{i}] - {n}[{j}]).norm(dim=1, keepdim=True)",
]
MASKS = [
    "N = {n}.index_add(0, {i}[source != target], {m}[source[source != target]])",
    "N = {n} * {e}[mask].mean()",
    "N = {n} + (self.weight[0, 0] / ({i}[mask] + 1).double()).sum()",
    "N = {n} * {e}[mask].cumsum(0).sum()",
    "E = {e} - {f}[mask]",  # which eager runs only for one row, or all
    "N = {n} + ({e}[mask] * (self.weight[0] * 0 + mask.sum()).expand({e}[mask].shape).sqrt()).sum()",
    "E = {e} * 1\nE[mask] = {f}[mask].sin()",
    "N = {n} + {e}.new_zeros(int({i}.max()) + 1, 3).index_add(0, {i}, {e}).mean()",
]
# Points at which eager is exact, most of them in f32.
EXACT = [
    "E = {e} + {n}.detach()[{i}].mul(0).add(1) // 0.1",
    "E = {e} * (1 / ({n}[{i}].detach().sigmoid().neg().ceil() + 0)).sign()",
    "E = {e} + (({n}[{i}].detach().float() * 0 + 8192) * ({j}[:, None] % 2 * 3 + 1)).log2().floor()",
    "E = {e} * (({n}[{i}].detach().float() * 0).cos() == 1)",
    "E = {e} + F.layer_norm(({n}[{i}, :1].detach() + 30).float().repeat(1, 24), (24,), eps=1e-12)[:, :3]",
    "E = {n}[{i}] * ({j}[:, None] + 1700000000 > 1700000000.5)",
]
WRITES = [
    "N = {n} * 1\nN[1:] += {m}[:-1]\nN[:, 0].mul_(2)",
    "E = {e} + 0\nearly = E[:, 1]\nE.t()[1:].neg_()\nE = E + early[:, None]",
    "E = {n}[{i}]\nL = E.detach()\nL += {e}",
    "E = {e}.detach()",
    "N = {n}.view_as({n})",
    "memory.index_add_(0, {i}, {e}.detach())\nN = {n} + memory",
    "E = memory[{i}] * {e}\nmemory.mul_(0.5)",
    "idxc.scatter.scatter_max({e}.detach(), {i}, 0, out=memory)\nN = {n} + memory",
    "E = self.table({i}).square()\nself.table.weight.data.mul_(0.5)",
    "self.total += {e}.detach().sum(0)\nE = {e} + self.total",
    "self.steps += 1\nE = {n}[{i}] * self.steps.clone()",
]
LEAVES = [
    "E = {n}[{i}]\nL = E.new_zeros(3, 3, requires_grad=True)\nE = E + E @ L",
    "L = torch.ones_like({e}, requires_grad=True)\nE = {n}[{i}] * L",
    "L = {n}[{i}].detach().requires_grad_()\nE = L.sin() * {e}",
    "with torch.enable_grad():\n    E = {n}[{i}] * 2",
]
FORCES = ["N = slope({e}, x)", "N = slope({n}, x)", "E = slope({n}, w)"]
PYTHON = [
    "E = {n}[{i}] * k",
    "N = {n} * rate",
    "E = {e} * 2 if {i}.sum() % 2 else -{e}",
    "log.append({e}.sum())\nE = {e} * len(log)",
    "batch['kept'] = {n} * 2\nN = batch['kept'] + batch['x']",
    "N = {n} / self.temperature",
    "self.calls += 1\nE = {e} / self.calls",
    "self.extra = {n}[{i}].square().sum()\nE = {e}",
    "N = {n} * random.random()",
    "N = {n} + data['paper'].x",
]
FIRST = [(LOOKUPS, 5), (TABLES, 3), (SCATTERS, 2)]
LATER = [
    *((LOOKUPS, 2), (TABLES, 2), (SCATTERS, 5), (DENSE, 4), (NORMS, 3)),
    *((MASKS, 2), (EXACT, 1), (WRITES, 3), (LEAVES, 1), (FORCES, 2), (PYTHON, 2)),
]
# With `pure=True` the caller vouches for these. idxc sees the others for itself.
IMPURE = ("self.temperature", "random.random")

# Each follows a step that made `V`.
SEQUELS = [
    "if V.requires_grad:\n    V.register_hook(lambda g: g * 10)",
    "V.relu_()",
    "V += 1",
    "with torch.no_grad():\n    V.clamp_(min=-1)",
    "V = Halved.apply(V, V)",
    "V = Halved.apply(V, V.cos())",
    "V = self.norm(V)",
    "V = self.norm(V)",
    "torch._dynamo.graph_break()",
]
