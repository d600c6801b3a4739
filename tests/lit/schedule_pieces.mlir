// RUN: idxc opt %s -p fuse,schedule --split-input-file | filecheck %s
// On the CPU, a feature loop is cut where the pieces of a row meet.

// The update's index is checked once, in its own piece, and nothing is selected.
// CHECK-LABEL: func.func @two
// CHECK: sched.piece 0 to 16 along 1
// CHECK-NOT: sched.for
// CHECK: sched.check
// CHECK-NEXT: sched.for
// CHECK-NOT: idx.select
// CHECK: sched.piece 16 to 40 along 1
// CHECK-NEXT: sched.for
// CHECK-NOT: sched.check
// CHECK-NOT: idx.select
func.func @two(%a: tensor<?x16xf32>, %b: tensor<?x40xf32>, %i: tensor<?xi64>) -> tensor<?x40xf32> {
  %p = idx.gather %a[%i] axis 0 : tensor<?x16xf32>
  %q = idx.gather %b[%i] axis 0 : tensor<?x40xf32>
  %r = idx.update_slice %q, %p axis 1 start 0 : tensor<?x40xf32>
  %s = idx.mul %r, %r : tensor<?x40xf32>
  func.return %s : tensor<?x40xf32>
}

// -----
// Pieces that would not fill a vector stay in one loop.
// CHECK-LABEL: func.func @narrow
// CHECK-NOT: sched.piece
func.func @narrow(%a: tensor<?x3xf32>, %b: tensor<?x7xf32>, %i: tensor<?xi64>) -> tensor<?x7xf32> {
  %p = idx.gather %a[%i] axis 0 : tensor<?x3xf32>
  %q = idx.gather %b[%i] axis 0 : tensor<?x7xf32>
  %r = idx.update_slice %q, %p axis 1 start 0 : tensor<?x7xf32>
  %s = idx.mul %r, %r : tensor<?x7xf32>
  func.return %s : tensor<?x7xf32>
}
