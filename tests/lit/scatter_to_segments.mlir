// RUN: idxc opt %s -p scatter-to-segments | filecheck %s --check-prefixes=CHECK,SORTED
// RUN: idxc opt %s -p scatter-to-segments --target triton --no-atomics | filecheck %s --check-prefixes=CHECK,SORTED
// RUN: idxc opt %s -p scatter-to-segments --target triton --arch sm_90 | filecheck %s --check-prefixes=CHECK,ATOMIC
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
