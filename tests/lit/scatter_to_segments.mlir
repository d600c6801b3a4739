// RUN: idxc opt %s -p scatter-to-segments | filecheck %s --check-prefixes=CHECK,SORTED,CPU
// RUN: idxc opt %s -p scatter-to-segments --target triton --no-atomics | filecheck %s --check-prefixes=CHECK,SORTED
// RUN: idxc opt %s -p scatter-to-segments --target triton --arch sm_90 | filecheck %s --check-prefixes=CHECK,ATOMIC,GPU
// gfx90a adds floats only by compare-and-swap.
// RUN: idxc opt %s -p scatter-to-segments --target hip --arch gfx90a | filecheck %s --check-prefixes=CHECK,SORTED

// CHECK-LABEL: @add
// SORTED-NEXT: %[[PLAN:.*]] = idx.plan %i wrap origin "idx.scatter_add" : !idx.plan<12, 5>
// SORTED-NEXT: idx.segment_reduce add %x[%[[PLAN]]], %v axis 1 of %i : tensor<2x5x8xf32>
// ATOMIC-NEXT: idx.scatter_add %x[%i], %v axis 1 wrap
// CHECK-NEXT: func.return
func.func @add(%x: tensor<2x5x8xf32>, %i: tensor<3x4xi16>, %v: tensor<2x3x4x8xf32>) -> tensor<2x5x8xf32> {
  %y = idx.scatter_add %x[%i], %v axis 1 wrap : tensor<2x5x8xf32>
  func.return %y : tensor<2x5x8xf32>
}

// No target has an atomic for the other reductions.
// CHECK-LABEL: @others
// CHECK-NEXT: idx.plan %i origin "idx.scatter_max"
// CHECK-NEXT: idx.segment_reduce max
// CHECK-NEXT: idx.plan %i origin "mine"
// CHECK-NEXT: idx.segment_reduce last
// CHECK-NEXT: func.return
func.func @others(%x: tensor<5xf32>, %i: tensor<7xi64>, %v: tensor<7xf32>) -> tensor<5xf32> {
  %y = idx.scatter_max %x[%i], %v axis 0 : tensor<5xf32>
  %z = idx.scatter_set %y[%i], %v axis 0 origin "mine" : tensor<5xf32>
  func.return %z : tensor<5xf32>
}

// CHECK-LABEL: @two_indices
// CHECK-NEXT: %[[ROW:.*]] = idx.check_index %i below 5
// CHECK-NEXT: %[[COLUMN:.*]] = idx.check_index %j below 3
// CHECK-NEXT: %[[WIDTH:.*]] = idx.constant 3
// CHECK-NEXT: %[[START:.*]] = idx.mul %[[ROW]], %[[WIDTH]]
// CHECK-NEXT: %[[KEY:.*]] = idx.add %[[START]], %[[COLUMN]]
// CHECK-NEXT: idx.reshape %x : tensor<15xf32>
// CHECK-NEXT: idx.plan %[[KEY]] {{.*}} : !idx.plan<7, 15>
// CHECK-NEXT: idx.segment_reduce min
// CHECK-NEXT: idx.reshape {{.*}} : tensor<5x3xf32>
func.func @two_indices(%x: tensor<5x3xf32>, %i: tensor<7xi64>, %j: tensor<7xi8>, %v: tensor<7xf32>) -> tensor<5x3xf32> {
  %y = idx.scatter_min %x[%i, %j], %v axis 0 : tensor<5x3xf32>
  func.return %y : tensor<5x3xf32>
}

// One entry cannot collide, so it is not sorted.
// CHECK-LABEL: @one_entry
// CHECK-NEXT: idx.scatter_set
// CHECK-NEXT: func.return
func.func @one_entry(%x: tensor<2x100xf32>, %i: tensor<i64>, %v: tensor<100xf32>) -> tensor<2x100xf32> {
  %y = idx.scatter_set %x[%i], %v axis 0 : tensor<2x100xf32>
  func.return %y : tensor<2x100xf32>
}

// Nor can one in each row.
// CHECK-LABEL: @one_entry_in_each_row
// CHECK-NOT: idx.plan
func.func @one_entry_in_each_row(%x: tensor<9x5xf32>, %i: tensor<9xi64>, %v: tensor<9xf32>) -> tensor<9x5xf32> {
  %rows = idx.iota axis 0 : tensor<9xi64>
  %y = idx.scatter_max %x[%rows, %i], %v axis 0 : tensor<9x5xf32>
  func.return %y : tensor<9x5xf32>
}

// On the CPU a thread owns a row, unless the rows are few or their segments wide.
// CHECK-LABEL: @by_row
// CPU: idx.scatter_max
// GPU: idx.segment_reduce max
// CHECK: idx.segment_reduce min
// CHECK: idx.segment_reduce mul
func.func @by_row(%x: tensor<9x5xf32>, %wide: tensor<9x5x16xf32>, %few: tensor<2x5xf32>, %i: tensor<9x7xi64>, %j: tensor<2x7xi64>) -> (tensor<9x5xf32>, tensor<9x5x16xf32>, tensor<2x5xf32>) {
  %rows = idx.iota axis 0 : tensor<9x7xi64>
  %ones = idx.constant 1.0 : tensor<9x7xf32>
  %a = idx.scatter_max %x[%rows, %i], %ones axis 0 : tensor<9x5xf32>
  %wide_ones = idx.constant 1.0 : tensor<9x7x16xf32>
  %b = idx.scatter_min %wide[%rows, %i], %wide_ones axis 0 : tensor<9x5x16xf32>
  %two = idx.iota axis 0 : tensor<2x7xi64>
  %twos = idx.constant 2.0 : tensor<2x7xf32>
  %c = idx.scatter_mul %few[%two, %j], %twos axis 0 : tensor<2x5xf32>
  func.return %a, %b, %c : tensor<9x5xf32>, tensor<9x5x16xf32>, tensor<2x5xf32>
}
