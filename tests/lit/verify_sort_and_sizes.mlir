// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of the sort, and of a size from data.

// CHECK: error: idx.argsort: needs an axis to sort along (C1)
func.func @f(%x: tensor<f32>) {
  %y = idx.argsort %x : tensor<i64>
  func.return
}

// -----
// CHECK: error: idx.argsort: the result must have the shape [4, 2], but has [3, 2] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.argsort %x descending : tensor<3x2xi64>
  func.return
}

// -----
// CHECK: error: idx.argsort: the result is too long (C3)
func.func @f(%x: tensor<4xf32>) {
  %y = idx.argsort %x : tensor<5xi64>
  func.return
}

// -----
// CHECK: error: idx.argsort: gives i64, and is not defined on i1 (C4)
func.func @f(%x: tensor<4xf32>) {
  %y = idx.argsort %x : tensor<4xi32>
  func.return
}

// -----
// CHECK: error: idx.bind_size: the count must be a tensor<i64> (C1)
func.func @f(%n: tensor<1xi64>) {
  idx.bind_size %n as "K"
  func.return
}

// -----
// CHECK: error: idx.bind_size: the size must be a name, such as "K" (C2)
func.func @f(%n: tensor<i64>) {
  idx.bind_size %n as "K+1"
  func.return
}

// -----
// CHECK: error: idx.iota: no argument binds the size "K"
func.func @f(%n: tensor<i64>) {
  %i = idx.iota axis 0 : tensor<?xi64, #idx.dims<"K">>
  idx.bind_size %n as "K"
  func.return
}
