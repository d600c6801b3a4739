// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of the ops that work element by element.

// CHECK: error: idx.constant: 300 is not a value of i8 (C1)
func.func @f() {
  %y = idx.constant 300 : tensor<2xi8>
  func.return
}

// -----
// CHECK: error: idx.constant: 0.5 is not a value of i64 (C1)
func.func @f() {
  %y = idx.constant 0.5 : tensor<2xi64>
  func.return
}

// -----
// CHECK: error: idx.constant: 1.8446744073709552e+19 is not a value of i64 (C1)
func.func @f() {
  %y = idx.constant 18446744073709551615 : tensor<2xi64>
  func.return
}

// -----
// CHECK: error: idx.iota: axis 1 is not in a tensor of rank 1 (C1)
func.func @f() {
  %y = idx.iota axis 1 : tensor<2xi64>
  func.return
}

// -----
// CHECK: error: idx.add: takes 2 operands, but got 1 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.add %x : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.add: operand 1 must have the shape [4, 3], but has [3, 4] (C2)
func.func @f(%x: tensor<4x3xf32>, %z: tensor<3x4xf32>) {
  %y = idx.add %x, %z : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.neg: the result must have the shape [4, 3], but has [12] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.neg %x : tensor<12xf32>
  func.return
}

// -----
// CHECK: error: idx.mul: operand 1 must have the shape [N], but has [M] (C2)
func.func @f(%x: tensor<?xf32, #idx.dims<"N">>, %z: tensor<?xf32, #idx.dims<"M">>) {
  %y = idx.mul %x, %z : tensor<?xf32>
  func.return
}

// -----
// CHECK: error: idx.add: element types differ: f32 and f64 (C3)
func.func @f(%x: tensor<4x3xf32>, %z: tensor<4x3xf64>) {
  %y = idx.add %x, %z : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.lt: a comparison gives i1, not f32 (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.lt %x, %x : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.select: the condition must be i1 (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.select %x, %x, %x : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.exp: is not defined on i64 (C4)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.exp %i : tensor<5xi64>
  func.return
}

// -----
// CHECK: error: idx.and: is not defined on f32 (C4)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.and %x, %x : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.random: is not defined on i32 (C4)
func.func @f(%x: tensor<2xi32>) {
  %y = idx.random %x, %x : tensor<2xi32>
  func.return
}
