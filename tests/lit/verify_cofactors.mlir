// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of idx.cofactors.

// CHECK: error: idx.cofactors: each operand must have the shape [4], but has [3] (C1)
func.func @f(%x: tensor<4xf32>, %g: tensor<4xi64>, %t: tensor<3xf32>) {
  %y = idx.cofactors %x of %x by %g below 2 along %x, %t : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.cofactors: the groups must be i64 (C2)
func.func @f(%x: tensor<4xf32>, %g: tensor<4xi32>) {
  %y = idx.cofactors %x of %x by %g below 2 : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.cofactors: is not defined on f16 (C3)
func.func @f(%x: tensor<4xf16>, %g: tensor<4xi64>) {
  %y = idx.cofactors %x of %x by %g below 2 : tensor<4xf16>
  func.return
}
