// RUN: idxc opt %s -p scatter-to-segments,fuse,group | filecheck %s

// CHECK-LABEL: @unequal_tables
// CHECK-NEXT: idx.plan %i
// CHECK-NEXT: idx.plan %j
// CHECK-NEXT: %x, %y = idx.group -> tensor<5x8xf32>, tensor<9x36xf16> {
// CHECK-NEXT: idx.fused by {{.*}} feature 8)
// CHECK: idx.fused by {{.*}} feature 36)
// CHECK: idx.yield
// CHECK-NEXT: }
// CHECK-NEXT: func.return %x, %y
func.func @unequal_tables(%a: tensor<5x8xf32>, %i: tensor<3xi64>, %u: tensor<3x8xf32>, %b: tensor<9x36xf16>, %j: tensor<7xui8>, %v: tensor<7x36xf16>) -> (tensor<5x8xf32>, tensor<9x36xf16>) {
  %x = idx.scatter_add %a[%i], %u axis 0 : tensor<5x8xf32>
  %y = idx.scatter_add %b[%j], %v axis 0 : tensor<9x36xf16>
  func.return %x, %y : tensor<5x8xf32>, tensor<9x36xf16>
}

// A kernel waits for what it reads, through a GEMM too.
// CHECK-LABEL: @dependent
// CHECK-NOT: idx.group
// CHECK: idx.bmm
// CHECK-NOT: idx.group
// CHECK: func.return
func.func @dependent(%a: tensor<8x8xf32>, %i: tensor<8xi64>) -> tensor<8x8xf32> {
  %x = idx.gather %a[%i] axis 0 : tensor<8x8xf32>
  %y = idx.bmm %x, %a "mk,kn->mn" : tensor<8x8xf32>
  %z = idx.gather %y[%i] axis 1 : tensor<8x8xf32>
  func.return %z : tensor<8x8xf32>
}
