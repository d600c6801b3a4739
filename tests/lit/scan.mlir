// RUN: idxc opt %s -p differentiate,fuse,schedule | filecheck %s
// A running sum is one launch on three axes, and its gradient is the same from the other end.

// CHECK-LABEL: func.func @f(
// CHECK: idx.reshape %x : tensor<6x5x1xf32>
// CHECK: sched.launch @scan0[{{.*}}] sizes [6, 5, 1]
// CHECK-LABEL: func.func @f_vjp(
// CHECK: sched.launch @scan
// CHECK: sched.launch @scan
// CHECK: sched.scan @scan0 of f32
// CHECK: sched.scan @scan1 reversed of f32
func.func @f(%x: tensor<2x3x5xf32>) -> tensor<2x3x5xf32> {
  %y = idx.cumsum %x axis 2 : tensor<2x3x5xf32>
  func.return %y : tensor<2x3x5xf32>
}
