// RUN: idxc opt %s -p drop-cofactors | filecheck %s

// The hints go, with what only they used. A `stop_gradient` is no hint.
// CHECK-LABEL: @hints(
// CHECK-NEXT:    %cut = idx.stop_gradient %x
// CHECK-NEXT:    return %cut
func.func @hints(%x: tensor<4xf32>, %g: tensor<4xi64>) -> tensor<4xf32> {
  %slope = idx.cos %x : tensor<4xf32>
  %product = idx.cofactors %x of %slope by %g below 2 : tensor<4xf32>
  %sloped = idx.with_slope %product, %x, %slope : tensor<4xf32>
  %untied = idx.no_tie %sloped : tensor<4xf32>
  %cut = idx.stop_gradient %untied : tensor<4xf32>
  return %cut : tensor<4xf32>
}
