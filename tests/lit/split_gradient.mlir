// RUN: idxc opt %s -p differentiate,simplify,scatter-to-segments,cache-plans,split-gradient --split-input-file | filecheck %s

// The plan that both halves use is handed over, and the gather is made again.
// CHECK-LABEL: func.func @shared_forward(
// CHECK-SAME:    -> (tensor<3x16xf32>, !idx.plan<5, 3>)
// CHECK:       func.func @shared_backward(
// CHECK-SAME:    !idx.plan<5, 3>
// CHECK-SAME:    idx.backward_of = "shared", idx.saved = [0 : i64, 1 : i64, 3 : i64]
// CHECK-NOT:     = idx.plan
// CHECK:         idx.gather %x[%i]
// CHECK-NOT:     = idx.plan
// CHECK:         return
// CHECK-NOT:   @shared_vjp
func.func @shared(%x: tensor<3x16xf32>, %i: tensor<5xi64>) -> tensor<3x16xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<5x16xf32>
  %wave = idx.sin %rows : tensor<5x16xf32>
  %y = idx.scatter_add %x[%i], %wave axis 0 : tensor<3x16xf32>
  return %y : tensor<3x16xf32>
}

// -----

// A CPU adds narrow rows up with no sort, so each half has a plan of its own.
// CHECK-LABEL: func.func @narrow_backward(
// CHECK:         = idx.plan
func.func @narrow(%x: tensor<3x4xf32>, %i: tensor<5xi64>) -> tensor<3x4xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<5x4xf32>
  %y = idx.scatter_add %x[%i], %rows axis 0 : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

// Of the table only its height is kept. A plan that only the backward needs is made there.
// CHECK-LABEL: func.func @rows_forward(
// CHECK-NOT:     idx.plan
// CHECK:         idx.size : !idx.size<"N">
// CHECK:       func.func @rows_backward(%i: tensor<5xi64>, %{{[0-9]+}}: !idx.size<"N">, %{{[0-9]+}}: tensor<5x4xf32>)
// CHECK:         idx.plan %i
func.func @rows(%x: tensor<?x4xf32, #idx.dims<"N">>, %i: tensor<5xi64>) -> tensor<5x4xf32> {
  %y = idx.gather %x[%i] axis 0 : tensor<5x4xf32>
  return %y : tensor<5x4xf32>
}

// -----

// A reduction is saved. A result is taken as it is, and is not returned twice.
// CHECK-LABEL: func.func @reduced_forward(%x: tensor<3x4xf32>) -> (tensor<3xf32>, tensor<3xf32>)
// CHECK:         return %y, %total
// CHECK:       func.func @reduced_backward(%y: tensor<3xf32>, %total: tensor<3xf32>,
// CHECK-NOT:     idx.sum
// CHECK-NOT:     idx.exp
// CHECK:         return
func.func @reduced(%x: tensor<3x4xf32>) -> tensor<3xf32> {
  %total = idx.sum %x axes [1] : tensor<3xf32>
  %wave = idx.sin %total : tensor<3xf32>
  %y = idx.exp %wave : tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// With no derivative there is nothing to split.
// CHECK-LABEL: func.func @counts(
// CHECK-NOT:   @counts_
func.func @counts(%x: tensor<3xi32>, %i: tensor<5xi64>) -> tensor<5xi32> {
  %y = idx.gather %x[%i] axis 0 : tensor<5xi32>
  return %y : tensor<5xi32>
}

// -----

// The forward writes a GEMM's operand anyway, so that is saved, and not the sum that it came from.
// CHECK-LABEL: func.func @mean_forward(
// CHECK:         return %y, %mean :
func.func @mean(%x: tensor<3x4x5xf32>, %w: tensor<5x6xf32>) -> tensor<3x6xf32> {
  %total = idx.sum %x axes [1] : tensor<3x5xf32>
  %quarter = idx.constant 0.25 : tensor<3x5xf32>
  %mean = idx.mul %total, %quarter : tensor<3x5xf32>
  %y = idx.bmm %mean, %w "mk,kn->mn" : tensor<3x6xf32>
  return %y : tensor<3x6xf32>
}

// -----

// Recomputing the second state would recompute the first, so both are saved.
// CHECK-LABEL: func.func @recurrent_forward(
// CHECK:         return %y, {{.*}}%first, {{.*}}%second{{.*}} :
func.func @recurrent(%x: tensor<3x4xf32>, %w: tensor<4x4xf32>) -> tensor<3x4xf32> {
  %a = idx.bmm %x, %w "mk,kn->mn" : tensor<3x4xf32>
  %gate = idx.tanh %a : tensor<3x4xf32>
  %first = idx.mul %gate, %a : tensor<3x4xf32>
  %b = idx.bmm %first, %w "mk,kn->mn" : tensor<3x4xf32>
  %next = idx.tanh %b : tensor<3x4xf32>
  %second = idx.mul %next, %first : tensor<3x4xf32>
  %y = idx.bmm %second, %w "mk,kn->mn" : tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
