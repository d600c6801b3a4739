// RUN: idxc opt %s -p simplify | filecheck %s

// CHECK-LABEL: @norm(
// CHECK-NOT:     idx.concat
// CHECK:         idx.mul %re, %re
// CHECK:         idx.mul %im, %im
// CHECK-NOT:     idx.concat
// CHECK:         return
func.func @norm(%re: tensor<9x8x1xf32>, %im: tensor<9x8x1xf32>) -> tensor<9xf32> {
  %z = idx.concat %re, %im axis 2 : tensor<9x8x2xf32>
  %squares = idx.mul %z, %z : tensor<9x8x2xf32>
  %y = idx.sum %squares axes [1, 2] : tensor<9xf32>
  return %y : tensor<9xf32>
}

// A half type would round each pair, and a sum along another axis leaves the pieces joined.
// CHECK-LABEL: @staying(
// CHECK-COUNT-2: idx.concat
func.func @staying(%h: tensor<9x8x1xf16>, %k: tensor<9x8x1xf16>, %re: tensor<9x8x1xf32>, %im: tensor<9x8x1xf32>)
    -> (tensor<9xf16>, tensor<9x2xf32>) {
  %a = idx.concat %h, %k axis 2 : tensor<9x8x2xf16>
  %x = idx.sum %a axes [1, 2] : tensor<9xf16>
  %b = idx.concat %re, %im axis 2 : tensor<9x8x2xf32>
  %y = idx.sum %b axes [1] : tensor<9x2xf32>
  return %x, %y : tensor<9xf16>, tensor<9x2xf32>
}
