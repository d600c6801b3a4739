// RUN: idxc opt %s -p scatter-to-segments,cache-plans,fuse | filecheck %s
// RUN: idxc opt %examples/gcn.mlir -p fuse --target triton | filecheck %s --check-prefix=ATOMIC
// RUN: idxc opt %examples/gcn.mlir -p fuse | filecheck %s --check-prefix=UNPLANNED

// ATOMIC: %[[ZEROS:.*]] = idx.fused
// ATOMIC: idx.fused into %[[ZEROS]] ({{.*}}: outer "E", {{.*}}: feature 64)
// ATOMIC: idx.store {{.*}} atomic

// With neither a plan nor an atomic, a scatter is left alone.
// UNPLANNED: idx.scatter_add

!nodes = tensor<?x64xf32, #idx.dims<"N">>
!edges = tensor<?x64xf32, #idx.dims<"E">>
!ends = tensor<?xi64, #idx.dims<"E">>
!per_edge = tensor<?xf32, #idx.dims<"E">>

// A gather by the plan's own index is the segment's row, and the division is an epilogue.
// CHECK-LABEL: @scaled_differences
// CHECK-NEXT: %[[PLAN:.*]] = idx.plan %dst
// CHECK-NEXT: idx.fused by %[[PLAN]] (%s: segment "N", %e: entry "E", %f: feature 64)
// CHECK-NEXT:   %[[SRC:.*]] = idx.load %src[%e]
// CHECK-NEXT:   %[[ROW:.*]] = idx.check_index %[[SRC]] below "N"
// CHECK-NEXT:   %[[THERE:.*]] = idx.load %x[%[[ROW]], %f]
// CHECK-NEXT:   %[[HERE:.*]] = idx.load %x[%s, %f]
// CHECK-NEXT:   %[[TERM:.*]] = idx.sub %[[THERE]], %[[HERE]]
// CHECK-NEXT:   %[[SUM:.*]] = idx.reduce add %[[TERM]] over %e
// CHECK-NEXT:   %[[OUT:.*]] = idx.div %[[SUM]], %[[HERE]]
// CHECK-NEXT:   idx.store %[[OUT]] to 0[%s, %f]
// CHECK-NEXT: }
// CHECK-NEXT: func.return
func.func @scaled_differences(%x: !nodes, %src: !ends, %dst: !ends) -> !nodes {
  %a = idx.gather %x[%src] axis 0 : !edges
  %b = idx.gather %x[%dst] axis 0 : !edges
  %m = idx.sub %a, %b : !edges
  %zeros = idx.constant 0.0 : !nodes
  %sum = idx.scatter_add %zeros[%dst], %m axis 0 : !nodes
  %out = idx.div %sum, %x : !nodes
  func.return %out : !nodes
}

// A dot product for each entry rides along with a reduction that gathers the same rows.
// CHECK-LABEL: @shared_rows
// CHECK: idx.fused by {{.*}} -> tensor<?xf32, #idx.dims<"E">>, tensor<?x64xf32, #idx.dims<"N">>
// CHECK-NOT: idx.fused
// CHECK: func.return
func.func @shared_rows(%x: !nodes, %g: !nodes, %src: !ends, %dst: !ends) -> (!per_edge, !nodes) {
  %a = idx.gather %g[%dst] axis 0 : !edges
  %b = idx.gather %x[%src] axis 0 : !edges
  %ab = idx.mul %a, %b : !edges
  %dot = idx.sum %ab axes [1] : !per_edge
  %sum = idx.scatter_add %x[%src], %a axis 0 : !nodes
  func.return %dot, %sum : !per_edge, !nodes
}

// The second reduction gathers from the first, so they cannot share a kernel.
// CHECK-LABEL: @two_hops
// CHECK: %once = idx.fused by
// CHECK: %twice = idx.fused by
// CHECK: idx.load %once
func.func @two_hops(%x: !nodes, %src: !ends, %dst: !ends) -> !nodes {
  %a = idx.gather %x[%src] axis 0 : !edges
  %once = idx.scatter_add %x[%dst], %a axis 0 : !nodes
  %b = idx.gather %once[%src] axis 0 : !edges
  %twice = idx.scatter_add %x[%dst], %b axis 0 : !nodes
  func.return %twice : !nodes
}

// What is dear and read many times is computed once, at its own size.
// CHECK-LABEL: @expensive_values
// CHECK: %gate = idx.fused (%{{.*}}: feature "E")
// CHECK: %table = idx.fused (%{{.*}}: outer "N", %{{.*}}: feature 64)
// CHECK: %out = idx.fused (%{{.*}}: outer "E", %{{.*}}: feature 64)
// CHECK-NOT: idx.exp
// CHECK: func.return
func.func @expensive_values(%x: !nodes, %w: !per_edge, %src: !ends) -> !edges {
  %gate = idx.exp %w : !per_edge
  %gates = idx.broadcast %gate axes [1] : !edges
  %table = idx.exp %x : !nodes
  %rows = idx.gather %table[%src] axis 0 : !edges
  %out = idx.mul %rows, %gates : !edges
  func.return %out : !edges
}

// An axis that a reshape merged is split again, rather than divided for each element.
// CHECK-LABEL: @merged_heads
// CHECK-NEXT: idx.fused (%{{.*}}: outer 9, %{{.*}}: feature 4, %{{.*}}: feature 16)
// CHECK-NOT: idx.floordiv
// CHECK: func.return
func.func @merged_heads(%w: tensor<9x4xf32>, %x: tensor<9x64xf32>) -> tensor<9x64xf32> {
  %wide = idx.broadcast %w axes [2] : tensor<9x4x16xf32>
  %flat = idx.reshape %wide : tensor<9x64xf32>
  %y = idx.mul %flat, %x : tensor<9x64xf32>
  func.return %y : tensor<9x64xf32>
}

// Assigning rows is one kernel, and the host tests that a dynamic window fits.
// CHECK-LABEL: @assign_rows
// CHECK-NEXT: idx.require "N-3" else
// CHECK-NEXT: idx.fused
// CHECK: idx.load %v[{{.*}}] if
// CHECK-NOT: idx.fused
// CHECK: func.return
func.func @assign_rows(%x: !nodes, %v: tensor<1x64xf32>) -> !nodes {
  %a = idx.update_slice %x, %v axis 0 start 2 : !nodes
  %b = idx.update_slice %a, %v axis 0 start 2 : !nodes
  func.return %b : !nodes
}

// Every row is the same, but a bad index is still an error.
// CHECK-LABEL: @check_survives
// CHECK: idx.check_index
func.func @check_survives(%x: !nodes, %src: !ends) -> !edges {
  %ones = idx.constant 1.0 : !nodes
  %rows = idx.gather %ones[%src] axis 0 : !edges
  func.return %rows : !edges
}

// A GEMM takes views as they lie, and a result never aliases an argument.
// CHECK-LABEL: @views
// CHECK-NEXT: %t = idx.permute %a
// CHECK-NEXT: %y = idx.bmm %t, %a
// CHECK-NEXT: %[[COPY:.*]] = idx.fused
// CHECK: func.return %y, %[[COPY]]
func.func @views(%a: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
  %t = idx.permute %a order [1, 0] : tensor<8x8xf32>
  %y = idx.bmm %t, %a "mk,kn->mn" : tensor<8x8xf32>
  func.return %y, %a : tensor<8x8xf32>, tensor<8x8xf32>
}

// A sum over many rows joins the kernel that makes them.
// CHECK-LABEL: @bias_gradient
// CHECK:       idx.fused (%{{.*}}: entry 2000, %{{.*}}: feature 32) -> tensor<2000x32xf32>, tensor<32xf32>
// CHECK-NOT:   idx.fused
// CHECK:       func.return
func.func @bias_gradient(%g: tensor<2000x32xf32>) -> (tensor<2000x32xf32>, tensor<32xf32>) {
  %d = idx.tanh %g : tensor<2000x32xf32>
  %b = idx.sum %d axes [0] : tensor<32xf32>
  func.return %d, %b : tensor<2000x32xf32>, tensor<32xf32>
}

// Few rows would be one chunk, and so one thread's work.
// CHECK-LABEL: @few_rows
// CHECK:       idx.fused (%{{.*}}: outer 200
// CHECK:       idx.fused (%{{.*}}: entry 200
func.func @few_rows(%g: tensor<200x32xf32>) -> (tensor<200x32xf32>, tensor<32xf32>) {
  %d = idx.tanh %g : tensor<200x32xf32>
  %b = idx.sum %d axes [0] : tensor<32xf32>
  func.return %d, %b : tensor<200x32xf32>, tensor<32xf32>
}
