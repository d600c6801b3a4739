// RUN: idxc opt %s -p fuse,group --target triton | filecheck %s

// Two chains go side by side, however far apart the program has them.
// CHECK-LABEL: @towers
// CHECK-NEXT: idx.group
// CHECK: idx.yield
// CHECK-COUNT-4: idx.bmm
// CHECK-NEXT: idx.group
func.func @towers(%x: tensor<99x8xf32>, %y: tensor<77x8xf32>, %w: tensor<8x8xf32>) -> (tensor<99x8xf32>, tensor<77x8xf32>) {
  %a = idx.tanh %x : tensor<99x8xf32>
  %b = idx.bmm %a, %w "mk,kn->mn" : tensor<99x8xf32>
  %c = idx.bmm %b, %w "mk,kn->mn" : tensor<99x8xf32>
  %d = idx.tanh %c : tensor<99x8xf32>
  %e = idx.tanh %y : tensor<77x8xf32>
  %f = idx.bmm %e, %w "mk,kn->mn" : tensor<77x8xf32>
  %g = idx.bmm %f, %w "mk,kn->mn" : tensor<77x8xf32>
  %h = idx.tanh %g : tensor<77x8xf32>
  func.return %d, %h : tensor<99x8xf32>, tensor<77x8xf32>
}

// Unless that would hold the large buffers of both at once.
// CHECK-LABEL: @large
// CHECK-NEXT: idx.fused
// CHECK: idx.bmm
// CHECK: tensor<9000001x8xf32> {
func.func @large(%x: tensor<9000000x8xf32>, %y: tensor<9000001x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
  %a = idx.tanh %x : tensor<9000000x8xf32>
  %b = idx.bmm %a, %x "mk,mn->kn" : tensor<8x8xf32>
  %c = idx.tanh %y : tensor<9000001x8xf32>
  %d = idx.bmm %c, %y "mk,mn->kn" : tensor<8x8xf32>
  func.return %b, %d : tensor<8x8xf32>, tensor<8x8xf32>
}
