// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of idx.fused, of the ops in its body, and of idx.group.

// CHECK: error: idx.fused: axes must go outer, segment, entry, feature (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%f: feature 3, %n: outer 4) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: a segment axis needs a plan or one key (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: segment 4, %e: entry 5, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: the plan must have the shape [5, 4], but has [6, 4] (C1)
func.func @f(%x: tensor<4x3xf32>, %p: !idx.plan<6, 4>) {
  %y = idx.fused by %p (%n: segment 4, %e: entry 5, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: needs one store to each result (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f]
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: idx.div uses a reduction inside the reduced axes (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: entry 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce add %v over %n : f32
    %d = idx.div %v, %s : f32
    idx.store %d to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: reductions cannot nest (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: entry 4, %f: feature 3) -> tensor<f32> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce add %v over %n : f32
    %t = idx.reduce add %s over %f : f32
    idx.store %t to 0[]
  }
  func.return
}

// -----
// CHECK: error: idx.fused: `into` must have the shape [4, 3], but has [4, 2] (C4)
func.func @f(%x: tensor<4x3xf32>, %b: tensor<4x2xf32>) {
  %y = idx.fused into %b (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f] atomic
  }
  func.return
}

// -----
// CHECK: error: idx.fused: idx.neg must work in f32, not in a half type (C5)
func.func @f(%x: tensor<4x3xf16>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf16> {
    %v = idx.load %x[%n, %f] : f16
    %w = idx.neg %v : f16
    idx.store %w to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.load: needs 2 coordinates of type i64 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n] : f32
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.load: element types differ: f64 and f32 (C2)
func.func @f(%x: tensor<4x3xf64>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.reduce: reduces over the entry axis, or over the last feature axes (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<3xf32> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce add %v over %n : f32
    idx.store %s to 0[%f]
  }
  func.return
}

// -----
// CHECK: error: idx.reduce: features can be reduced only if static, and at most 4096 (C1)
func.func @f(%x: tensor<4x?xf32, #idx.dims<"F">>) {
  %y = idx.fused (%n: outer 4, %f: feature "F") -> tensor<4xf32> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce add %v over %f : f32
    idx.store %s to 0[%n]
  }
  func.return
}

// -----
// CHECK: error: idx.reduce: `last` reduces over entries (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4xf32> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce last %v over %f : f32
    idx.store %s to 0[%n]
  }
  func.return
}

// -----
// CHECK: error: idx.reduce: element types differ: f32 and f64 (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4xf64> {
    %v = idx.load %x[%n, %f] : f32
    %s = idx.reduce add %v over %f : f64
    idx.store %s to 0[%n]
  }
  func.return
}

// -----
// CHECK: error: idx.segment_size: needs a kernel with a plan or a key (C1)
func.func @f() {
  %y = idx.fused (%n: outer 4) -> tensor<4xi64> {
    %c = idx.segment_size : i64
    idx.store %c to 0[%n]
  }
  func.return
}

// -----
// CHECK: error: idx.segment_size: the result must be i64 (C2)
func.func @f(%p: !idx.plan<5, 4>) {
  %y = idx.fused by %p (%n: segment 4, %e: entry 5) -> tensor<4xi32> {
    %c = idx.segment_size : i32
    idx.store %c to 0[%n]
  }
  func.return
}

// -----
// CHECK: error: idx.store: there is no result 1 (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 1[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.store: needs 2 coordinates of type i64 (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %v]
  }
  func.return
}

// -----
// CHECK: error: idx.store: element types differ: i64 and f32 (C3)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %n to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.store: atomic stores go with `into`, and not with other stores (C4)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    idx.store %v to 0[%n, %f] atomic
  }
  func.return
}

// -----
// CHECK: error: idx.yield: must end an idx.group (C1)
func.func @f(%x: tensor<4x3xf32>) {
  idx.yield %x
  func.return
}

// -----
// CHECK: error: idx.group: must hold fused ops, and yield all their results in order (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %g = idx.group -> tensor<4x3xf32> {
    %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
      %v = idx.load %x[%n, %f] : f32
      idx.store %v to 0[%n, %f]
    }
    idx.yield %x
  }
  func.return
}

// -----
// CHECK: error: idx.group: its members must be independent (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %g, %h = idx.group -> tensor<4x3xf32>, tensor<4x3xf32> {
    %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
      %v = idx.load %x[%n, %f] : f32
      idx.store %v to 0[%n, %f]
    }
    %z = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
      %v = idx.load %y[%n, %f] : f32
      idx.store %v to 0[%n, %f]
    }
    idx.yield %y, %z
  }
  func.return
}

// -----
// CHECK: error: idx.load: cannot stand outside a kernel
func.func @f(%x: tensor<4x3xf32>) {
  %v = idx.load %x[] : f32
  func.return
}

// -----
// CHECK: error: idx.reshape: cannot stand in a kernel
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    %r = idx.reshape %x : tensor<12xf32>
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.neg: works on scalars in a kernel, but got tensor<4x3xf32>
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%n: outer 4, %f: feature 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%n, %f] : f32
    %r = idx.neg %x : tensor<4x3xf32>
    idx.store %v to 0[%n, %f]
  }
  func.return
}

// -----
// CHECK: error: idx.key: must be an i64 that does not vary along the features (C1)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%r: outer 4, %s: segment 5, %e: entry 3) -> tensor<4x5xf32> {
    %v = idx.load %x[%r, %e] : f32
    %t = idx.reduce add %v over %e : f32
    idx.key %v
    idx.store %t to 0[%r, %s]
  }
  func.return
}

// -----
// CHECK: error: idx.key: idx.reduce cannot read the segment (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%r: outer 4, %s: segment 5, %e: entry 3) -> tensor<4x5xf32> {
    %v = idx.load %x[%s, %e] : f32
    %t = idx.reduce add %v over %e : f32
    idx.key %e
    idx.store %t to 0[%r, %s]
  }
  func.return
}

// -----
// CHECK: error: idx.key: its kernel stores only by segment (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%r: outer 4, %s: segment 5, %e: entry 3) -> tensor<4x3xf32> {
    %v = idx.load %x[%r, %e] : f32
    idx.key %e
    idx.store %v to 0[%r, %e]
  }
  func.return
}

// -----
// CHECK: error: idx.key: its kernel cannot reduce features (C2)
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.fused (%r: outer 4, %s: segment 5, %e: entry 3, %f: feature 3) -> tensor<4x5xf32> {
    %v = idx.load %x[%r, %f] : f32
    %t = idx.reduce add %v over %f : f32
    idx.key %e
    idx.store %t to 0[%r, %s]
  }
  func.return
}
