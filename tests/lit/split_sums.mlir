// RUN: idxc opt %s -p fuse,split-sums,group --target triton | filecheck %s

// The second halves wait for each other.
// CHECK-LABEL: @two_biases
// CHECK: idx.fused ({{.*}} outer 63, {{.*}} entry 16, {{.*}} feature 64) -> tensor<63x64xf32>, tensor<1000x64xf32>
// CHECK: idx.bmm
// CHECK: idx.fused ({{.*}} outer 63, {{.*}} entry 16, {{.*}} feature 64) -> tensor<63x64xf32>
// CHECK: idx.fused ({{.*}} entry 63, {{.*}} feature 64) -> tensor<64xf32>
func.func @two_biases(%x: tensor<1000x64xf32>, %w: tensor<64x64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %g = idx.tanh %x : tensor<1000x64xf32>
  %h = idx.bmm %g, %w "mk,kn->mn" : tensor<1000x64xf32>
  %a = idx.sum %g axes [0] : tensor<64xf32>
  %b = idx.sum %h axes [0] : tensor<64xf32>
  func.return %a, %b : tensor<64xf32>, tensor<64xf32>
}

// A kernel waits for the first of these, and the second has nothing to share a launch with.
// CHECK-LABEL: @awaited
// CHECK-NOT: entry 16
// CHECK: func.return
func.func @awaited(%x: tensor<1000x64xf32>) -> tensor<64xf32> {
  %a = idx.sum %x axes [0] : tensor<64xf32>
  %m = idx.broadcast %a axes [0] : tensor<1000x64xf32>
  %d = idx.maximum %x, %m : tensor<1000x64xf32>
  %b = idx.sum %d axes [0] : tensor<64xf32>
  func.return %b : tensor<64xf32>
}
