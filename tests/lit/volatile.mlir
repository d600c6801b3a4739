// RUN: idxc opt %s -p differentiate | filecheck %s --check-prefix JOINT
// RUN: idxc opt %s -p differentiate,simplify,split-gradient | filecheck %s

!nodes = tensor<?x4xf32, #idx.dims<"N">>
!edges = tensor<?x4xf32, #idx.dims<"E">>

// A large table is cut at the difference of its rows.
// JOINT-LABEL: @few_rows_vjp(
// JOINT:         %[[DIFFERENCE:.*]] = idx.sub
// JOINT-NEXT:    idx.snapshot %[[DIFFERENCE]] : tensor<5x4xf32>
// CHECK-LABEL: @few_rows_forward(
// CHECK-SAME:    -> (tensor<5x4xf32>, tensor<5x4xf32>)
// CHECK-NOT:     idx.snapshot
// CHECK-LABEL: @few_rows_backward(
// CHECK-SAME:    idx.saved = [1 : i64, 2 : i64, 4 : i64]
// CHECK-NOT:     idx.gather
func.func @few_rows(%w: tensor<1000x4xf32>, %i: tensor<5xi64>, %j: tensor<5xi64>) -> tensor<5x4xf32>
    attributes {idx.volatile_arguments = [0]} {
  %a = idx.gather %w[%i] axis 0 : tensor<5x4xf32>
  %b = idx.gather %w[%j] axis 0 : tensor<5x4xf32>
  %d = idx.sub %a, %b : tensor<5x4xf32>
  %s = idx.sin %d : tensor<5x4xf32>
  return %s : tensor<5x4xf32>
}

// The typical sizes say that this table is smaller than its rows, so it is copied.
// JOINT-LABEL: @many_rows_vjp(
// JOINT-NEXT:    %[[COPY:.*]] = idx.snapshot %w
// JOINT-NEXT:    idx.gather %[[COPY]][%i]
// CHECK-LABEL: @many_rows_forward(
// CHECK:         return %{{.*}}, %w :
// CHECK-LABEL: @many_rows_backward(
// CHECK-SAME:    idx.saved = [1 : i64, 3 : i64]
// CHECK:         idx.gather
func.func @many_rows(%w: !nodes, %i: tensor<?xi64, #idx.dims<"E">>) -> !edges
    attributes {idx.volatile_arguments = [0], idx.typical = {E = 1000, N = 10}} {
  %a = idx.gather %w[%i] axis 0 : !edges
  %s = idx.sin %a : !edges
  return %s : !edges
}

// A volatile result that the backward reads is returned twice.
// CHECK-LABEL: @result_forward(
// CHECK:         return %[[TOP:.*]], %[[TOP]] :
// CHECK-LABEL: @result_backward(
// CHECK-SAME:    idx.saved = [0 : i64, 2 : i64]
func.func @result(%x: tensor<5x4xf32>) -> tensor<5xf32> attributes {idx.volatile_results = [0]} {
  %top = idx.max %x axes [1] : tensor<5xf32>
  return %top : tensor<5xf32>
}
