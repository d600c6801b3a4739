// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: sched.stage: a fix_up must follow a main stage, and neither has `when` (sched.kernel's C4)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 { sched.stage fix_up { } }

// -----
// CHECK: error: sched.stage: 'features' must name distinct axes of the kernel (sched.kernel's C5)
sched.kernel @k(%x: memref<?xf32>) roles ["feature"] widths [0] sizes 1 writes 1 {
  sched.stage main with <features = [1]> { }
}

// -----
// CHECK: error: sched.if: `whole` must stand in sched.chunks (sched.kernel's C6)
sched.kernel @k(%x: memref<?xf32>) roles ["entry"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.segments axes [] chunk 4 { sched.if whole { } }
} }

// -----
// CHECK: error: sched.store: what sched.ahead gives may only lead to a prefetch (sched.kernel's C6)
sched.kernel @k(%x: memref<?xi64>) roles ["outer"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.parallel (%i) axes [0] {
    %later = sched.ahead axes [0] by 4
    sched.store %later to %x[%i]
  }
} }

// -----
// CHECK: error: sched.read: stands in a loop that still writes its array (sched.kernel's C7)
sched.kernel @k(%x: memref<?xi64>) roles ["entry"] widths [0] sizes 1 writes 1 { sched.stage main {
  %sum = sched.accumulator add axes [] : !sched.array<i64>
  sched.for (%e) axes [0] {
    sched.accumulate %sum, %e
    %so_far = sched.read %sum : i64
  }
} }

// -----
// CHECK: error: sched.accumulate: several threads would write one array (sched.kernel's C7)
sched.kernel @k(%x: memref<?xi64>) roles ["outer"] widths [0] sizes 1 writes 1 { sched.stage main {
  %sum = sched.accumulator add axes [] : !sched.array<i64>
  sched.parallel (%i) axes [0] { sched.accumulate %sum, %i }
} }

// -----
// CHECK: error: sched.read: reads one chunk's partial result (sched.kernel's C8)
sched.kernel @k(%x: memref<i64>) roles ["entry"] widths [0] sizes 1 writes 1 { sched.stage main {
  sched.segments axes [] chunk 4 { sched.chunks {
    %sum = sched.accumulator add axes [] : !sched.array<i64>
    sched.for (%e) axes [0] { sched.accumulate %sum, %e }
    sched.if first { %total = sched.read %sum : i64 }
  } }
} }

// -----
// CHECK: error: sched.stage: must store the same for a segment of several chunks as for a segment of one
sched.kernel @k(%x: memref<i64>) roles ["entry"] widths [0] sizes 1 writes 1 { sched.stage main {
  %n = sched.size 0 : i64
  sched.segments axes [] chunk 4 { sched.chunks { sched.if whole { sched.store %n to %x[] } } }
} }

// -----
// CHECK: error: sched.stage: `when short` must store what the stages without `when` store
sched.kernel @k(%x: memref<i64>) roles ["entry"] widths [0] sizes 1 writes 1 {
  sched.stage main {
    %n = sched.size 0 : i64
    sched.store %n to %x[]
  }
  sched.stage main when short { }
}

// -----
// CHECK: error: sched.store: element types differ (C3)
sched.kernel @k(%x: memref<f32>) roles [] widths [] sizes 1 writes 1 { sched.stage main {
  %n = sched.size 0 : i64
  sched.store %n to %x[]
} }

// -----
// CHECK: error: sched.store: the kernel only reads this buffer (C4)
sched.kernel @k(%x: memref<i64>, %y: memref<i64>) roles [] widths [] sizes 1 writes 1 { sched.stage main {
  %n = sched.size 0 : i64
  sched.store %n to %x[]
} }
