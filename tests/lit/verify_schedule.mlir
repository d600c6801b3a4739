// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: sched.for: the kernel has no axis 3 (C1)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.for (%i) axes [3] { %n = sched.size 0 : i64 }
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.for: needs 1 positions (C2)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.for axes [0] { %n = sched.size 0 : i64 }
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.stage: cannot stand in another stage (C3)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.stage main { %n = sched.size 0 : i64 }
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.accumulate: needs a sched.accumulator (C2)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %one = idx.constant 1.0 : f32
  %a = sched.array axes [0] : !sched.array<f32>
  sched.accumulate %a, %one
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.accumulate: element types differ (C3)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %one = idx.constant 1.0 : f32
  %a = sched.accumulator add axes [] : !sched.array<f64>
  sched.accumulate %a, %one
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.save: needs a sched.accumulator (C2)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %a = sched.array axes [0] : !sched.array<f32>
  sched.save %a
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.table: must end with a sched.load (C3)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %n = sched.size 0 : i64
  %t = sched.table (%i) axes [0] of %n along 0 : !sched.array<f32> { %m = sched.size 0 : i64 }
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.size: there is no size 1 (C2)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %n = sched.size 1 : i64
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.load: needs 1 coordinates of type i64 (C2)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %v = sched.load %x[] : f32
} }
func.func @f() { func.return }

// -----
// CHECK: error: idx.segment_size: must stand in an idx.fused
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main {
  %v = idx.segment_size : i64
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.size: cannot stand outside a kernel
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %n = sched.size 0 : i64
  func.return
}

// -----
// CHECK: error: sched.kernel: needs a role, a width and a size for each axis (C1)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [] sizes 1 writes 1 { sched.stage main { %n = sched.size 0 : i64 } }
func.func @f() { func.return }

// -----
// CHECK: error: sched.kernel: takes only buffers (C2)
sched.kernel @k(%x: f32) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage main { %n = sched.size 0 : i64 } }
func.func @f() { func.return }

// -----
// CHECK: error: sched.kernel: holds only stages (C3)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { %n = sched.size 0 : i64 }
func.func @f() { func.return }

// -----
// CHECK: error: sched.launch: `into` must match the results (C1)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.launch @g[%a, %a] into %b sizes [2, 2, 2] : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: sched.launch: has nothing to join (C2)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.launch @g[%a, %a] sizes [2, 2, 2] joins : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: sched.launch: its arguments do not fit @g (C3)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.launch @g[%a, %b] sizes [2, 2, 2] : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: sched.launch: there is no kernel @h (C3)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.launch @h[%a, %a] sizes [2, 2, 2] : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: sched.alloc: `reusing` must have the result's type (C1)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.alloc reusing %b : tensor<2x2xf32>
  func.return
}

// -----
// CHECK: error: sched.filled: the result must be of that type (C1)
sched.gemm @g "mk,kn->mn" of f32
func.func @f(%a: tensor<2x2xf32>, %b: tensor<3xf32>) {
  %c = sched.filled %a with %b : tensor<3xf32>
  func.return
}

// -----
// CHECK: error: sched.piece: must lie within its axis's width (C3)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [8] sizes 1 writes 1 { sched.stage main {
  sched.piece 4 to 9 along 0 { %n = sched.size 0 : i64 }
} }
func.func @f() { func.return }

// -----
// CHECK: error: sched.stage has no choice 'costs': it has features, cost, step,
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [8] sizes 1 writes 1 {
  sched.stage main with <costs = 2> { %n = sched.size 0 : i64 }
}

// -----
// CHECK: error: sched.stage needs 'features' to be a list
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [8] sizes 1 writes 1 {
  sched.stage main with <features = 0> { %n = sched.size 0 : i64 }
}

// -----
// CHECK: error: sched.for needs 'lanes' to be a power of two up to 256
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [8] sizes 1 writes 1 { sched.stage main {
  sched.for (%i) axes [0] with <lanes = 3> { %n = sched.size 0 : i64 }
} }

// -----
// CHECK: error: sched.for is given 'unroll' twice
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [8] sizes 1 writes 1 { sched.stage main {
  sched.for (%i) axes [0] with <unroll = 2, unroll = 4> { %n = sched.size 0 : i64 }
} }
