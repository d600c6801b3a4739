// RUN: idxc opt %s -p defer-softmax | filecheck %s

// CHECK-LABEL: @attention(
// CHECK:         %weights = idx.exp
// CHECK-NOT:     idx.gather
// CHECK:         idx.broadcast %weights axes [2]
// CHECK:         idx.eq %total
// CHECK:         %[[SUM:.*]] = idx.scatter_add %{{.*}}[%i], %messages
// CHECK:         idx.div %[[SUM]], %{{.*}} : tensor<5x2x4xf32>
func.func @attention(%v: tensor<9x2x4xf32>, %s: tensor<9x2xf32>, %i: tensor<9xi64>, %j: tensor<9xi64>) -> tensor<5x2x4xf32> {
  %start = idx.constant -inf : tensor<5x2xf32>
  %peak = idx.scatter_max %start[%i], %s axis 0 : tensor<5x2xf32>
  %peaks = idx.gather %peak[%i] axis 0 : tensor<9x2xf32>
  %below = idx.sub %s, %peaks : tensor<9x2xf32>
  %weights = idx.exp %below : tensor<9x2xf32>
  %none = idx.constant 0.0 : tensor<5x2xf32>
  %total = idx.scatter_add %none[%i], %weights axis 0 : tensor<5x2xf32>
  %totals = idx.gather %total[%i] axis 0 : tensor<9x2xf32>
  %share = idx.div %weights, %totals : tensor<9x2xf32>
  %shares = idx.broadcast %share axes [2] : tensor<9x2x4xf32>
  %messages = idx.mul %v, %shares : tensor<9x2x4xf32>
  %zeros = idx.constant 0.0 : tensor<5x2x4xf32>
  %out = idx.scatter_add %zeros[%i], %messages axis 0 : tensor<5x2x4xf32>
  return %out : tensor<5x2x4xf32>
}

// The weights could all be so small that their products underflow.
// CHECK-LABEL: @not_the_peak(
// CHECK:         idx.div %weights, %totals
func.func @not_the_peak(%v: tensor<9x2x4xf32>, %s: tensor<9x2xf32>, %i: tensor<9xi64>, %j: tensor<9xi64>) -> tensor<5x2x4xf32> {
  %start = idx.constant 0.0 : tensor<5x2xf32>
  %peak = idx.scatter_max %start[%i], %s axis 0 : tensor<5x2xf32>
  %peaks = idx.gather %peak[%i] axis 0 : tensor<9x2xf32>
  %below = idx.sub %s, %peaks : tensor<9x2xf32>
  %weights = idx.exp %below : tensor<9x2xf32>
  %none = idx.constant 0.0 : tensor<5x2xf32>
  %total = idx.scatter_add %none[%i], %weights axis 0 : tensor<5x2xf32>
  %totals = idx.gather %total[%i] axis 0 : tensor<9x2xf32>
  %share = idx.div %weights, %totals : tensor<9x2xf32>
  %shares = idx.broadcast %share axes [2] : tensor<9x2x4xf32>
  %messages = idx.mul %v, %shares : tensor<9x2x4xf32>
  %zeros = idx.constant 0.0 : tensor<5x2x4xf32>
  %out = idx.scatter_add %zeros[%i], %messages axis 0 : tensor<5x2x4xf32>
  return %out : tensor<5x2x4xf32>
}

// The entries of a segment have different totals.
// CHECK-LABEL: @other_index(
// CHECK:         idx.div %weights, %totals
func.func @other_index(%v: tensor<9x2x4xf32>, %s: tensor<9x2xf32>, %i: tensor<9xi64>, %j: tensor<9xi64>) -> tensor<5x2x4xf32> {
  %start = idx.constant -inf : tensor<5x2xf32>
  %peak = idx.scatter_max %start[%i], %s axis 0 : tensor<5x2xf32>
  %peaks = idx.gather %peak[%i] axis 0 : tensor<9x2xf32>
  %below = idx.sub %s, %peaks : tensor<9x2xf32>
  %weights = idx.exp %below : tensor<9x2xf32>
  %none = idx.constant 0.0 : tensor<5x2xf32>
  %total = idx.scatter_add %none[%i], %weights axis 0 : tensor<5x2xf32>
  %totals = idx.gather %total[%i] axis 0 : tensor<9x2xf32>
  %share = idx.div %weights, %totals : tensor<9x2xf32>
  %shares = idx.broadcast %share axes [2] : tensor<9x2x4xf32>
  %messages = idx.mul %v, %shares : tensor<9x2x4xf32>
  %zeros = idx.constant 0.0 : tensor<5x2x4xf32>
  %out = idx.scatter_add %zeros[%j], %messages axis 0 : tensor<5x2x4xf32>
  return %out : tensor<5x2x4xf32>
}

// It would round at other places.
// CHECK-LABEL: @half(
// CHECK:         idx.div %weights, %totals
func.func @half(%v: tensor<9x2x4xbf16>, %s: tensor<9x2xbf16>, %i: tensor<9xi64>, %j: tensor<9xi64>) -> tensor<5x2x4xbf16> {
  %start = idx.constant -inf : tensor<5x2xbf16>
  %peak = idx.scatter_max %start[%i], %s axis 0 : tensor<5x2xbf16>
  %peaks = idx.gather %peak[%i] axis 0 : tensor<9x2xbf16>
  %below = idx.sub %s, %peaks : tensor<9x2xbf16>
  %weights = idx.exp %below : tensor<9x2xbf16>
  %none = idx.constant 0.0 : tensor<5x2xbf16>
  %total = idx.scatter_add %none[%i], %weights axis 0 : tensor<5x2xbf16>
  %totals = idx.gather %total[%i] axis 0 : tensor<9x2xbf16>
  %share = idx.div %weights, %totals : tensor<9x2xbf16>
  %shares = idx.broadcast %share axes [2] : tensor<9x2x4xbf16>
  %messages = idx.mul %v, %shares : tensor<9x2x4xbf16>
  %zeros = idx.constant 0.0 : tensor<5x2x4xbf16>
  %out = idx.scatter_add %zeros[%i], %messages axis 0 : tensor<5x2x4xbf16>
  return %out : tensor<5x2x4xbf16>
}
