"""A soap film on a wavy square wire, by Newton's method on a mesh of triangles.

The film has the least area, so the residual is the area's gradient, and its Jacobian is a sparse
Hessian. SciPy solves each linear system.
"""

import torch
from scipy.sparse import csr_array
from scipy.sparse.linalg import spsolve
from scipy.spatial import Delaunay

import idxc

axis = torch.linspace(0, 1, 60, dtype=torch.float64)
points = torch.cartesian_prod(axis, axis)
triangles = torch.from_numpy(Delaunay(points).simplices).long()
free = ((points > 0) & (points < 1)).all(1).nonzero()[:, 0]
wire = 0.1 * torch.sin(2 * torch.pi * points[:, 0]) + 0.4 * (points[:, 1] - 0.5) ** 2


def area(heights):
    corners = torch.cat([points, wire.index_copy(0, free, heights)[:, None]], 1)[triangles]
    normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    return normals.square().sum(1).sqrt().sum() / 2


slope, heights, hessian = torch.func.grad(area), wire[free], None
for step in range(20):
    # After the first step this refills the same matrix.
    hessian, residual = idxc.jacobian(slope, heights, out=hessian, return_value=True, sparse=True)
    print(f"step {step}: area {area(heights):.8f}, residual {residual.norm():.1e}")
    if residual.norm() < 1e-12:
        break
    arrays = hessian.values(), hessian.col_indices(), hessian.crow_indices()
    matrix = csr_array(tuple(array.numpy() for array in arrays), hessian.shape)
    heights = heights - torch.from_numpy(spsolve(matrix, residual.numpy()))
else:
    raise SystemExit("Newton's method did not converge")
print(f"{len(free):,} unknowns, {matrix.nnz:,} entries in the Hessian")
