// RUN: idxc opt %s -p differentiate,simplify,split-gradient | filecheck %s
// RUN: idxc opt %s -p fuse | filecheck %s --check-prefix=FUSED

// No mask is handed over: the backward half takes the key, and draws it again.
// CHECK-LABEL: func.func @dropout_forward(
// CHECK-NOT:     xi1
// CHECK:         idx.broadcast
// CHECK:       func.func @dropout_backward(%key: tensor<i64>,
// CHECK:         idx.random

// FUSED:     idx.fused
// FUSED:       idx.random {{.*}} : i64
// FUSED-NOT: idx.fused
!floats = tensor<?xf32, #idx.dims<"N">>
!words = tensor<?xi64, #idx.dims<"N">>

func.func @dropout(%x: !floats, %key: tensor<i64>) -> !floats {
  %keys = idx.broadcast %key axes [0] : !words
  %positions = idx.iota axis 0 : !words
  %bits = idx.random %keys, %positions : !words
  %half = idx.constant 1073741824 : !words
  %kept = idx.lt %bits, %half : tensor<?xi1>
  %doubled = idx.add %x, %x : !floats
  %zeros = idx.constant 0.0 : !floats
  %y = idx.select %kept, %doubled, %zeros : !floats
  func.return %y : !floats
}
