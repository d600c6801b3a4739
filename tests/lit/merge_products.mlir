// RUN: idxc opt %s -p merge-products --target triton | filecheck %s

// CHECK-LABEL: @siblings
// CHECK-NEXT: %[[W:.*]] = idx.concat %u, %v axis 0 : tensor<96x64xf32>
// CHECK-NEXT: %[[R:.*]] = idx.bmm %x, %[[W]] "mk,nk->mn" : tensor<9000x96xf32>
// CHECK-NEXT: idx.slice %[[R]] axis 1 start 0 : tensor<9000x64xf32>
// CHECK-NEXT: idx.slice %[[R]] axis 1 start 64 : tensor<9000x32xf32>
func.func @siblings(%x: tensor<9000x64xf32>, %u: tensor<64x64xf32>, %v: tensor<32x64xf32>) -> (tensor<9000x64xf32>, tensor<9000x32xf32>) {
  %a = idx.bmm %x, %u "mk,nk->mn" : tensor<9000x64xf32>
  %p = idx.tanh %a : tensor<9000x64xf32>
  %b = idx.bmm %x, %v "ab,cb->ac" : tensor<9000x32xf32>
  %q = idx.tanh %b : tensor<9000x32xf32>
  func.return %p, %q : tensor<9000x64xf32>, tensor<9000x32xf32>
}

// CHECK-LABEL: @sum
// CHECK: idx.concat %u, %v axis 0
// CHECK: idx.concat %a, %b axis 1
// CHECK-NEXT: idx.bmm
// CHECK-NEXT: func.return
func.func @sum(%x: tensor<9000x64xf32>, %u: tensor<64x64xf32>, %v: tensor<64x64xf32>) -> tensor<9000x64xf32> {
  %a = idx.tanh %x : tensor<9000x64xf32>
  %b = idx.exp %x : tensor<9000x64xf32>
  %p = idx.bmm %a, %u "mk,kn->mn" : tensor<9000x64xf32>
  %q = idx.bmm %b, %v "mk,kn->mn" : tensor<9000x64xf32>
  %r = idx.add %p, %q : tensor<9000x64xf32>
  func.return %r : tensor<9000x64xf32>
}

// Arguments would have to be copied side by side, and the second weight needs the first product.
// CHECK-LABEL: @left_apart
// CHECK-NOT: idx.concat
// CHECK: func.return
func.func @left_apart(%x: tensor<9000x64xf32>, %y: tensor<9000x64xf32>, %u: tensor<64x64xf32>, %s: tensor<64x64xf32>) -> (tensor<9000x64xf32>, tensor<64x64xf32>) {
  %p = idx.bmm %x, %u "mk,kn->mn" : tensor<9000x64xf32>
  %q = idx.bmm %y, %u "mk,kn->mn" : tensor<9000x64xf32>
  %r = idx.add %p, %q : tensor<9000x64xf32>
  %a = idx.bmm %s, %u "mk,nk->mn" : tensor<64x64xf32>
  %t = idx.tanh %a : tensor<64x64xf32>
  %b = idx.bmm %s, %t "mk,nk->mn" : tensor<64x64xf32>
  func.return %r, %b : tensor<9000x64xf32>, tensor<64x64xf32>
}
