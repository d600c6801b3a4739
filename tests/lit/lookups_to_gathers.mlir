// RUN: idxc opt %s -p lookups-to-gathers | filecheck %s

// CHECK-LABEL: @plain(
// CHECK-NEXT:    idx.gather %w[%i] axis 0 ordered origin "table" : tensor<5x4xf32>
// CHECK-NEXT:    return
func.func @plain(%w: tensor<100x4xf32>, %i: tensor<5xi64>) -> tensor<5x4xf32> {
  %rows = idx.sparse_lookup %w[%i] origin "table" : tensor<5x4xf32>
  return %rows : tensor<5x4xf32>
}

// CHECK-LABEL: @padded(
// CHECK:         %[[ROWS:.*]] = idx.gather %w[%i]
// CHECK:         idx.constant 7
// CHECK:         %[[CUT:.*]] = idx.stop_gradient %[[ROWS]]
// CHECK:         idx.select %{{.*}}, %[[CUT]], %[[ROWS]] : tensor<5x2x4xf32>
func.func @padded(%w: tensor<100x4xf32>, %i: tensor<5x2xi32>) -> tensor<5x2x4xf32> {
  %rows = idx.sparse_lookup %w[%i] padding 7 : tensor<5x2x4xf32>
  return %rows : tensor<5x2x4xf32>
}
