// RUN: idxc opt %s -p assume-sizes | filecheck %s
// RUN: idxc opt %s --size N=1000 -p assume-sizes | filecheck %s --check-prefix GIVEN
// RUN: idxc opt %s -p assume-sizes,move-products | filecheck %s --check-prefix MOVED
// RUN: idxc opt %s -p differentiate,split-gradient | filecheck %s --check-prefix DERIVED

!nodes = tensor<?x8xf32, #idx.dims<"N">>
!ends = tensor<?xi64, #idx.dims<"E">>
!rows = tensor<?x8xf32, #idx.dims<"E">>

// More edges than nodes, and more nodes than graphs.
// CHECK-LABEL: @unstated(
// CHECK-SAME:    idx.typical = {E = 1048576 : i64, G = 16384 : i64, N = 131072 : i64}
// GIVEN-LABEL: @unstated(
// GIVEN-SAME:    idx.typical = {E = 8000 : i64, G = 125 : i64, N = 1000 : i64}
// MOVED-LABEL: @unstated(
// MOVED:         idx.bmm {{.*}} : tensor<?x8xf32, #idx.dims<"N">>
func.func @unstated(%x: !nodes, %i: !ends, %w: tensor<8x8xf32>, %graph: tensor<?xi64>,
                    %base: tensor<?x8xf32, #idx.dims<"G">>) -> (!rows, tensor<?x8xf32>) {
  %rows = idx.gather %x[%i] axis 0 : !rows
  %y = idx.bmm %rows, %w "ek,kn->en" : !rows
  %pooled = idx.scatter_add %base[%graph], %x axis 0 : tensor<?x8xf32>
  return %y, %pooled : !rows, tensor<?x8xf32>
}

// What a function states is kept, and its derivatives inherit it.
// CHECK-LABEL: @stated(
// CHECK-SAME:    idx.typical = {E = 100 : i64, N = 5000 : i64}
// GIVEN-LABEL: @stated(
// GIVEN-SAME:    idx.typical = {E = 100 : i64, N = 1000 : i64}
// MOVED-LABEL: @stated(
// MOVED:         idx.bmm {{.*}} : tensor<?x8xf32, #idx.dims<"E">>
// DERIVED-LABEL: @stated_forward(
// DERIVED-SAME:    idx.typical = {E = 100 : i64, N = 5000 : i64}
// DERIVED-LABEL: @stated_backward(
// DERIVED-SAME:    idx.typical = {E = 100 : i64, N = 5000 : i64}
func.func @stated(%x: !nodes, %i: !ends, %w: tensor<8x8xf32>) -> !rows
    attributes {idx.typical = {E = 100, N = 5000}} {
  %rows = idx.gather %x[%i] axis 0 : !rows
  %y = idx.bmm %rows, %w "ek,kn->en" : !rows
  return %y : !rows
}
