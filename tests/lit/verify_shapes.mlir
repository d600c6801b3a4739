// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of the ops that rearrange or reduce a tensor.

// CHECK: error: idx.permute: the order must hold each of 2 axes once (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.permute %x order [0, 0] : tensor<4x4xf32>
  func.return
}

// -----
// CHECK: error: idx.permute: the result must have the shape [3, 4], but has [4, 3] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.permute %x order [1, 0] : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.permute: element types differ: f32 and f16 (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.permute %x order [1, 0] : tensor<3x4xf16>
  func.return
}

// -----
// CHECK: error: idx.reshape: [4, 3] and [13] differ in element count (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.reshape %x : tensor<13xf32>
  func.return
}

// -----
// CHECK: error: idx.reshape: element types differ: f32 and i32 (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.reshape %x : tensor<12xi32>
  func.return
}

// -----
// CHECK: error: idx.broadcast: axes must increase (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.broadcast %x axes [1, 0] : tensor<2x2x4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.broadcast: the source must have the shape [3, 2], but has [4, 3] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.broadcast %x axes [0] : tensor<4x3x2xf32>
  func.return
}

// -----
// CHECK: error: idx.broadcast: element types differ: f32 and f64 (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.broadcast %x axes [0] : tensor<2x4x3xf64>
  func.return
}

// -----
// CHECK: error: idx.slice: axis 2 is not in a tensor of rank 2 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.slice %x axis 2 start 0 : tensor<2x3xf32>
  func.return
}

// -----
// CHECK: error: idx.slice: the step must be positive, but is 0 (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.slice %x axis 0 start 0 step 0 : tensor<2x3xf32>
  func.return
}

// -----
// CHECK: error: idx.slice: the window must have the shape [2, 3], but has [2, 2] (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.slice %x axis 0 start 0 : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: idx.slice: 2 positions from 1 with step 3 do not fit an axis of size 4 (C4)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.slice %x axis 0 start 1 step 3 : tensor<2x3xf32>
  func.return
}

// -----
// CHECK: error: idx.slice: element types differ: f32 and f64 (C5)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.slice %x axis 0 start 0 : tensor<2x3xf64>
  func.return
}

// -----
// CHECK: error: idx.update_slice: 2 positions from -1 with step 1 do not fit an axis of size 4 (C4)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.update_slice %x, %u axis 0 start -1 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.update_slice: the result must have the shape [4, 3], but has [2, 3] (C6)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.update_slice %x, %u axis 0 start 0 : tensor<2x3xf32>
  func.return
}

// -----
// CHECK: error: idx.concat: needs at least one piece (C1)
func.func @f() {
  %y = idx.concat axis 0 : tensor<0xf32>
  func.return
}

// -----
// CHECK: error: idx.concat: axis -1 is not in a tensor of rank 2 (C2)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.concat %x, %u axis -1 : tensor<6x3xf32>
  func.return
}

// -----
// CHECK: error: idx.concat: piece 1 must have the shape [4, 3], but has [2, 3] (C3)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.concat %x, %u axis 1 : tensor<4x6xf32>
  func.return
}

// -----
// CHECK: error: idx.concat: the result must have the shape [6, 3], but has [7, 3] (C4)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.concat %x, %u axis 0 : tensor<7x3xf32>
  func.return
}

// -----
// CHECK: error: idx.concat: element types differ: f32 and f64 (C5)
func.func @f(%x: tensor<4x3xf32>, %u: tensor<2x3xf32>) {
  %y = idx.concat %x, %u axis 0 : tensor<6x3xf64>
  func.return
}

// -----
// CHECK: error: idx.sum: axes must increase (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.sum %x axes [0, 0] : tensor<3xf32>
  func.return
}

// -----
// CHECK: error: idx.max: the result must have the shape [3], but has [4] (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.max %x axes [0] : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.sum: is not defined on i1 (C3)
func.func @f(%m: tensor<4xi1>) {
  %y = idx.sum %m axes [0] : tensor<i1>
  func.return
}

// -----
// CHECK: error: idx.size: the result must be an !idx.size (C1)
func.func @f() {
  %n = idx.size : tensor<i64>
  func.return
}
