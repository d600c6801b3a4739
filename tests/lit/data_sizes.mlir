// RUN: idxc opt %s -p simplify | filecheck %s --check-prefix ORDER
// RUN: idxc opt %s -p default --grad | filecheck %s
// A size is bound as early as it can be, and only once. No launch spans it, and a backward pass is
// given it. A bare ? of a sort is its source's length.

// ORDER: idx.max
// ORDER-NEXT: idx.bind_size {{.*}} as "K"
// ORDER-NEXT: idx.exp
// ORDER-NOT: idx.bind_size
// ORDER: idx.argsort %x descending : tensor<?xi64, #idx.dims<"N">>

// CHECK-LABEL: func.func @pooled(
// CHECK: sched.launch
// CHECK-NOT: joins
// CHECK: idx.bind_size
// CHECK: sched.launch
// CHECK-LABEL: func.func @pooled_forward(
// CHECK: idx.bind_size
// CHECK-LABEL: func.func @pooled_backward(
// CHECK-SAME: !idx.size<"K">
// CHECK-NOT: idx.bind_size
// CHECK: func.return
!nodes = tensor<?xf32, #idx.dims<"N">>
!graphs = tensor<?xf32, #idx.dims<"K+1">>

func.func @pooled(%x: !nodes, %batch: tensor<?xi64>) -> (!graphs, tensor<?xi64>) {
  %terms = idx.exp %x : !nodes
  %last = idx.max %batch axes [0] : tensor<i64>
  idx.bind_size %last as "K"
  %zeros = idx.constant 0.0 : !graphs
  idx.bind_size %last as "K"
  %sums = idx.scatter_add %zeros[%batch], %terms axis 0 : !graphs
  %order = idx.argsort %x descending : tensor<?xi64>
  func.return %sums, %order : !graphs, tensor<?xi64>
}
