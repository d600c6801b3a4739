// RUN: idxc opt %s -p differentiate,differentiate --split-input-file | filecheck %s

// A gather transposes into a scatter-add. A second run of the pass adds nothing.
// CHECK-LABEL: func.func @rows(
// CHECK:       func.func @rows_vjp(%x: {{.*}}, %i: {{.*}}, %[[G:[0-9]+]]: tensor<5x4xf32>) -> (tensor<5x4xf32>, tensor<3x4xf32>)
// CHECK-SAME:    idx.vjp_of = "rows"
// CHECK-NEXT:    %y = idx.gather %x[%i] axis 0 wrap
// CHECK-NEXT:    %[[ZEROS:.*]] = idx.constant 0.0
// CHECK-NEXT:    %[[DX:.*]] = idx.scatter_add %[[ZEROS]][%i], %[[G]] axis 0 wrap
// CHECK-NEXT:    return %y, %[[DX]]
// CHECK-NOT:   func.func @rows
func.func @rows(%x: tensor<3x4xf32>, %i: tensor<5xi64>) -> tensor<5x4xf32> {
  %y = idx.gather %x[%i] axis 0 wrap : tensor<5x4xf32>
  return %y : tensor<5x4xf32>
}

// -----

// And the other way round. The base's gradient is the cotangent itself.
// CHECK-LABEL: func.func @add_rows_vjp(
// CHECK-SAME:    %[[G:[0-9]+]]: tensor<3x4xf32>)
// CHECK-NEXT:    %y = idx.scatter_add
// CHECK-NEXT:    %[[DV:.*]] = idx.gather %[[G]][%i] axis 0
// CHECK-NEXT:    return %y, %[[G]], %[[DV]]
func.func @add_rows(%x: tensor<3x4xf32>, %i: tensor<5xi64>, %v: tensor<5x4xf32>) -> tensor<3x4xf32> {
  %y = idx.scatter_add %x[%i], %v axis 0 : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

// The gradients of a GEMM are GEMMs with other layouts: nothing is permuted.
// CHECK-LABEL: func.func @product_vjp(
// CHECK-NOT:     idx.permute
// CHECK-DAG:     idx.bmm %{{.*}}, %b "bmn,bnk->bmk"
// CHECK-DAG:     idx.bmm %a, %{{.*}} "bmk,bmn->bnk"
// CHECK-NOT:     idx.permute
// CHECK:         return
func.func @product(%a: tensor<2x3x4xf32>, %b: tensor<2x5x4xf32>) -> tensor<2x3x5xf32> {
  %y = idx.bmm %a, %b "bmk,bnk->bmn" : tensor<2x3x5xf32>
  return %y : tensor<2x3x5xf32>
}

// -----

// Ties are counted in f32, as the division is done, once for each row of the result.
// CHECK-LABEL: func.func @largest_vjp(
// CHECK:         idx.scatter_add {{.*}} : tensor<3x4xf32>
// CHECK:         %[[SHARE:.*]] = idx.div {{.*}} : tensor<3x4xf32>
// CHECK:         idx.gather %[[SHARE]][%i]
func.func @largest(%x: tensor<3x4xbf16>, %i: tensor<5xi64>, %v: tensor<5x4xbf16>) -> tensor<3x4xbf16> {
  %y = idx.scatter_max %x[%i], %v axis 0 : tensor<3x4xbf16>
  return %y : tensor<3x4xbf16>
}

// -----

// The winner of an overwrite is found without the feature axis.
// CHECK-LABEL: func.func @overwrite_vjp(
// CHECK:         idx.scatter_set {{.*}} : tensor<3xi64>
// CHECK:         idx.select {{.*}} : tensor<5x4xf32>
func.func @overwrite(%x: tensor<3x4xf32>, %i: tensor<5xi64>, %v: tensor<5x4xf32>) -> tensor<3x4xf32> {
  %y = idx.scatter_set %x[%i], %v axis 0 : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

// Zeros stay symbolic: nothing is computed for what lies behind a stop_gradient.
// CHECK-LABEL: func.func @stopped_vjp(
// CHECK-NOT:     idx.cos
// CHECK:         %[[DX:.*]] = idx.mul %{{[0-9]+}}, %c
// CHECK-NEXT:    %[[DW:.*]] = idx.constant 0.0
// CHECK-NEXT:    return %y, %[[DX]], %[[DW]]
func.func @stopped(%x: tensor<3xf32>, %w: tensor<3xf32>) -> tensor<3xf32> {
  %s = idx.sin %w : tensor<3xf32>
  %c = idx.stop_gradient %s : tensor<3xf32>
  %y = idx.mul %x, %c : tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// Slices that lie side by side transpose into one concatenation.
// CHECK-LABEL: func.func @halves_vjp(
// CHECK-NOT:     idx.update_slice
// CHECK:         %[[DX:.*]] = idx.concat
// CHECK-NEXT:    return %y, %[[DX]]
func.func @halves(%x: tensor<3x4xf32>) -> tensor<3x2xf32> {
  %left = idx.slice %x axis 1 start 0 : tensor<3x2xf32>
  %right = idx.slice %x axis 1 start 2 : tensor<3x2xf32>
  %y = idx.mul %left, %right : tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// -----

// Slices that take turns along an axis are stacked, with zeros for the turn that none takes.
// CHECK-LABEL: @interleaved_vjp(
// CHECK-NOT:     idx.update_slice
// CHECK:         %[[STACK:.*]] = idx.concat %{{.*}}, %{{.*}}, %{{.*}} axis 2 : tensor<5x4x3xf32>
// CHECK:         idx.reshape %[[STACK]] : tensor<5x12xf32>
func.func @interleaved(%x: tensor<5x12xf32>) -> tensor<5x4xf32> {
  %a = idx.slice %x axis 1 start 0 step 3 : tensor<5x4xf32>
  %b = idx.slice %x axis 1 start 2 step 3 : tensor<5x4xf32>
  %y = idx.mul %a, %b : tensor<5x4xf32>
  return %y : tensor<5x4xf32>
}

// -----

// A function of integers has no derivative.
// CHECK-LABEL: func.func @counts(
// CHECK-NOT:   func.func
func.func @counts(%x: tensor<3xi32>, %i: tensor<5xi64>) -> tensor<5xi32> {
  %y = idx.gather %x[%i] axis 0 : tensor<5xi32>
  return %y : tensor<5xi32>
}
