// RUN: idxc opt %s -p jvp | filecheck %s
// RUN: not idxc opt %s -p fuse,jvp 2>&1 | filecheck %s --check-prefix=FUSED

// CHECK:       func.func @main_jvp(%x: {{.*}}, %i: {{.*}}, %[[T:[0-9]+]]: tensor<3x4xf32>) -> (tensor<5x4xf32>, tensor<5x4xf32>)
// CHECK-SAME:    idx.jvp_of = "main"
// CHECK-NEXT:    %rows = idx.gather %x[%i]
// CHECK-NEXT:    %y = idx.exp %rows
// CHECK-NEXT:    %[[ROWS:.*]] = idx.gather %[[T]][%i]
// CHECK-NEXT:    %[[DY:.*]] = idx.mul %[[ROWS]], %y
// CHECK-NEXT:    return %y, %[[DY]]

// FUSED: cannot differentiate idx.fused: differentiate a module before its kernels are fused
func.func @main(%x: tensor<3x4xf32>, %i: tensor<5xi64>) -> tensor<5x4xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<5x4xf32>
  %y = idx.exp %rows : tensor<5x4xf32>
  return %y : tensor<5x4xf32>
}
