// RUN: idxc opt %s -p unroll-products | filecheck %s
// RUN: idxc opt %s -p unroll-products,fuse | filecheck %s --check-prefix FUSED
// RUN: idxc opt %s -p differentiate,simplify,unroll-products,split-gradient | filecheck %s --check-prefix SPLIT

// CHECK-LABEL: @thin(
// CHECK:         %[[TURNED:.*]] = idx.permute %w order [1, 0]
// CHECK-NEXT:    %[[ROWS:.*]] = idx.stored %[[TURNED]]
// CHECK-NEXT:    idx.bmm %e, %[[ROWS]] "ek,kn->en" unrolled
// FUSED-LABEL: @thin(
// FUSED-NOT:     idx.bmm
// FUSED-COUNT-2: idx.fma
// FUSED-NOT:     idx.bmm
// FUSED:         return
// The backward pass computes it again.
// SPLIT-LABEL: @thin_forward({{.*}}) -> tensor<40x32xf32>
// SPLIT-LABEL: @thin_backward(
// SPLIT:         idx.bmm {{.*}} unrolled
func.func @thin(%e: tensor<40x3xf32>, %w: tensor<32x3xf32>) -> tensor<40x32xf32> {
  %z = idx.bmm %e, %w "ek,nk->en" : tensor<40x32xf32>
  %y = idx.sin %z : tensor<40x32xf32>
  return %y : tensor<40x32xf32>
}

// Too many terms, too few features, weights for each row, and no kernel to join.
// CHECK-LABEL: @kept(
// CHECK-NOT:     unrolled
// CHECK:         return
func.func @kept(%long: tensor<40x9xf32>, %a: tensor<9x32xf32>, %e: tensor<40x3xf32>, %b: tensor<3x8xf32>,
                %own: tensor<40x3x32xf32>, %c: tensor<3x32xf32>)
    -> (tensor<40x32xf32>, tensor<40x8xf32>, tensor<40x32xf32>, tensor<40x32xf32>) {
  %p = idx.bmm %long, %a "ek,kn->en" : tensor<40x32xf32>
  %q = idx.bmm %e, %b "ek,kn->en" : tensor<40x8xf32>
  %r = idx.bmm %e, %own "ek,ekn->en" : tensor<40x32xf32>
  %s = idx.bmm %e, %c "ek,kn->en" : tensor<40x32xf32>
  %sp = idx.sin %p : tensor<40x32xf32>
  %sq = idx.sin %q : tensor<40x8xf32>
  %sr = idx.sin %r : tensor<40x32xf32>
  return %sp, %sq, %sr, %s : tensor<40x32xf32>, tensor<40x8xf32>, tensor<40x32xf32>, tensor<40x32xf32>
}
