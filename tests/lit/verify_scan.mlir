// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of the running sum, and of the kernels that are written by hand.

// CHECK: error: idx.cumsum: axis 2 is not in a tensor of rank 2 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.cumsum %x axis 2 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.cumsum: the result must have the shape [4, 3], but has [4] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.cumsum %x axis 1 reversed : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.cumsum: is not defined on i1 (C3)
func.func @f(%x: tensor<4xi1>) {
  %y = idx.cumsum %x axis 0 : tensor<4xi1>
  func.return
}

// -----
// CHECK: error: sched.launch: its arguments do not fit @s (C3)
sched.scan @s of f32
func.func @f(%x: tensor<4xf32>) {
  %y = sched.launch @s[%x] sizes [1, 4, 1] : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: sched.gemm: is not defined on f32 with a bias (C1)
sched.gemm @g "mk,kn->mn" biased of f32
func.func @f() {
  func.return
}
