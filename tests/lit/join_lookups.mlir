// RUN: idxc opt %s -p join-lookups | filecheck %s
// RUN: idxc opt %s -p join-lookups,differentiate | filecheck %s --check-prefix GRADIENT

// CHECK-LABEL: @few(
// CHECK:         idx.gather %w[%i] axis 0 joined
// CHECK:         idx.gather %w[%j] axis 0 wrap joined
// GRADIENT-LABEL: @few_vjp(
// GRADIENT:         %[[IDS:.*]] = idx.concat %i, %{{.*}} axis 0 : tensor<12xi64>
// GRADIENT:         idx.scatter_add %{{.*}}[%[[IDS]]], %{{.*}} axis 0 wrap
// GRADIENT-NOT:     idx.scatter_add
// GRADIENT:         return
func.func @few(%w: tensor<50000x2xf32>, %i: tensor<6xi64>, %j: tensor<2x3xi32>) -> (tensor<6x2xf32>, tensor<2x3x2xf32>) {
  %a = idx.gather %w[%i] axis 0 : tensor<6x2xf32>
  %b = idx.gather %w[%j] axis 0 wrap : tensor<2x3x2xf32>
  return %a, %b : tensor<6x2xf32>, tensor<2x3x2xf32>
}

// More entries than rows, typically more, a small table, and one lookup made twice.
// CHECK-LABEL: @apart(
// CHECK-NOT:     joined
func.func @apart(%w: tensor<50000x2xf32>, %i: tensor<30000xi64>, %j: tensor<30000xi64>,
                 %x: tensor<50000x2xf32>, %k: tensor<?xi64>, %small: tensor<100x2xf32>, %l: tensor<3xi64>,
                 %m: tensor<3xi64>, %y: tensor<50000x2xf32>)
    -> (tensor<30000x2xf32>, tensor<?x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>)
    attributes {idx.typical = {d0 = 60000}} {
  %a = idx.gather %w[%i] axis 0 : tensor<30000x2xf32>
  %b = idx.gather %w[%j] axis 0 : tensor<30000x2xf32>
  %many = idx.mul %a, %b : tensor<30000x2xf32>
  %unknown = idx.gather %x[%k] axis 0 : tensor<?x2xf32>
  %known = idx.gather %x[%l] axis 0 : tensor<3x2xf32>
  %c = idx.gather %small[%l] axis 0 : tensor<3x2xf32>
  %d = idx.gather %small[%m] axis 0 : tensor<3x2xf32>
  %cached = idx.mul %c, %d : tensor<3x2xf32>
  %e = idx.gather %y[%l] axis 0 : tensor<3x2xf32>
  %f = idx.gather %y[%l] axis 0 : tensor<3x2xf32>
  %twice = idx.mul %e, %f : tensor<3x2xf32>
  return %many, %unknown, %known, %cached, %twice
      : tensor<30000x2xf32>, tensor<?x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3x2xf32>
}
