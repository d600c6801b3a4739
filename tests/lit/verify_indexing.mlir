// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of gather, scatter and plans.

// CHECK: error: idx.gather: needs at least one index (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.gather %x[] axis 0 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: an index must be an integer, not f32 (C2)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xf32>) {
  %y = idx.gather %x[%i] axis 0 : tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: an index must be an integer, not i1 (C2)
func.func @f(%x: tensor<4x3xf32>, %m: tensor<4xi1>) {
  %y = idx.gather %x[%m] axis 0 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: index 1 must have the shape [5], but has [6] (C3)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>, %j: tensor<6xi64>) {
  %y = idx.gather %x[%i, %j] axis 0 : tensor<5xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: axis 2 is not in a tensor of rank 2 (C4)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = idx.gather %x[%i, %i] axis 1 : tensor<4x5xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: the result must have the shape [4, 5], but has [5, 3] (C5)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = idx.gather %x[%i] axis 1 : tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: element types differ: f32 and bf16 (C6)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = idx.gather %x[%i] axis 0 : tensor<5x3xbf16>
  func.return
}

// -----
// CHECK: error: idx.scatter_add: the updates must have the shape [4, 5], but has [5, 3] (C5)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>, %u: tensor<5x3xf32>) {
  %y = idx.scatter_add %x[%i], %u axis 1 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.scatter_max: the result must have the shape [4, 3], but has [5, 3] (C6)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>, %u: tensor<5x3xf32>) {
  %y = idx.scatter_max %x[%i], %u axis 0 : tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.scatter_set: element types differ: f32 and f64 (C7)
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>, %u: tensor<5x3xf64>) {
  %y = idx.scatter_set %x[%i], %u axis 0 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.scatter_add: is not defined on i1 (C7)
func.func @f(%m: tensor<5xi1>, %i: tensor<5xi64>) {
  %y = idx.scatter_add %m[%i], %m axis 0 : tensor<5xi1>
  func.return
}

// -----
// CHECK: error: idx.check_index: an index must be an integer, not f32 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.check_index %x below 4 : tensor<4x3xi64>
  func.return
}

// -----
// CHECK: error: idx.check_index: the result must have the shape [5], but has [4] (C2)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.check_index %i below 4 : tensor<4xi64>
  func.return
}

// -----
// CHECK: error: idx.check_index: the result must be i64, not i32 (C3)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.check_index %i below 4 : tensor<5xi32>
  func.return
}

// -----
// CHECK: error: idx.check_index: the guard must be i1 (C4)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.check_index %i below 4 if %i : tensor<5xi64>
  func.return
}

// -----
// CHECK: error: idx.check_divisor: the divisor must be an integer, not f32 (C1)
func.func @f(%x: tensor<4xf32>) {
  %y = idx.check_divisor %x : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.check_divisor: the result must have the shape [5], but has [4] (C2)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.check_divisor %i : tensor<4xi64>
  func.return
}

// -----
// CHECK: error: idx.segment_ids: an index must be an integer, not f32 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.segment_ids %x : tensor<9xi64>
  func.return
}

// -----
// CHECK: error: idx.segment_ids: the offsets and the result must have rank 1 (C2)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.segment_ids %i : tensor<3x3xi64>
  func.return
}

// -----
// CHECK: error: idx.segment_ids: the result must be i64, not i32 (C3)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.segment_ids %i : tensor<9xi32>
  func.return
}

// -----
// CHECK: error: idx.plan: an index must be an integer, not f32 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %p = idx.plan %x : !idx.plan<12, 4>
  func.return
}

// -----
// CHECK: error: idx.plan: the index has 5 entries, not 6 (C2)
func.func @f(%i: tensor<5xi64>) {
  %p = idx.plan %i : !idx.plan<6, 4>
  func.return
}

// -----
// CHECK: error: idx.plan: expected a plan, but got tensor<5xi64>
func.func @f(%i: tensor<5xi64>) {
  %p = idx.plan %i : tensor<5xi64>
  func.return
}

// -----
// CHECK: error: idx.segment_reduce: the base must have the shape [4, 4], but has [4, 3] (C1)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<5, 4>, %u: tensor<5x3xf32>) {
  %y = idx.segment_reduce add %x[%p], %u axis 1 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.segment_reduce: the plan has 5 entries, but the updates have 4 (C2)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<5, 4>, %u: tensor<5x3xf32>) {
  %y = idx.segment_reduce add %x[%p], %x axis 0 : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.segment_reduce: the result must have the shape [4, 3], but has [5, 3] (C3)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<5, 4>, %u: tensor<5x3xf32>) {
  %y = idx.segment_reduce add %x[%p], %u axis 0 : tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.segment_reduce: element types differ: f32 and f64 (C4)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<5, 4>, %u: tensor<5x3xf32>) {
  %y = idx.segment_reduce max %x[%p], %u axis 0 : tensor<4x3xf64>
  func.return
}

// -----
// CHECK: error: idx.segment_reduce: the index must be an integer (C5)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<5, 4>, %u: tensor<5x3xf32>) {
  %y = idx.segment_reduce add %x[%p], %u axis 0 of %u : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.sparse_lookup: the table must be a matrix, and an argument of the function (C1)
func.func @f(%w: tensor<9x4xf32>, %i: tensor<3xi64>) {
  %v = idx.neg %w : tensor<9x4xf32>
  %y = idx.sparse_lookup %v[%i] : tensor<3x4xf32>
  func.return
}

// -----
// CHECK: error: idx.sparse_lookup: an index must be an integer, not f32 (C2)
func.func @f(%w: tensor<9x4xf32>, %i: tensor<3xf32>) {
  %y = idx.sparse_lookup %w[%i] : tensor<3x4xf32>
  func.return
}

// -----
// CHECK: error: idx.sparse_lookup: the result must have the shape [3, 4], but has [3, 5] (C3)
func.func @f(%w: tensor<9x4xf32>, %i: tensor<3xi64>) {
  %y = idx.sparse_lookup %w[%i] : tensor<3x5xf32>
  func.return
}

// -----
// CHECK: error: idx.sparse_lookup: is not defined on i32 (C4)
func.func @f(%w: tensor<9x4xi32>, %i: tensor<3xi64>) {
  %y = idx.sparse_lookup %w[%i] : tensor<3x4xi32>
  func.return
}

// -----
// CHECK: error: idx.sparse_lookup: the padding row must not be negative (C5)
func.func @f(%w: tensor<9x4xf32>, %i: tensor<3xi64>) {
  %y = idx.sparse_lookup %w[%i] padding -2 : tensor<3x4xf32>
  func.return
}
